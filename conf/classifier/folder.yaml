# A classifier that is trained already.
name: ${oc.select:dataset.pretrained,null}  # a timm model, torchvision/NAME, Hugging Face's OWNER/NAME or module:factory
_target_: null  # or a class or function by its dotted path; add its arguments as +classifier.KEY=VALUE
weights: null
mean: null  # such as [0.5,0.5,0.5], if your own network expects normalised images
std: null
