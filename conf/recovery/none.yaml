# @package _global_
# As in the paper: purified images go to the classifier itself.
recovery: null
