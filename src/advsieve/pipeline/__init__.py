"""One fit and one evaluation, for Python and the command line alike."""
