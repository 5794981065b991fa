defaults:
  - folder_hardened
