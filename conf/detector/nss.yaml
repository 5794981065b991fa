name: nss
kernel: sigmoid  # or rbf
