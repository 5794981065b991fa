# A classifier that is trained already. Give classifier.name.
finetune: false
