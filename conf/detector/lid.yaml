name: lid
