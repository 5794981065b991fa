name: margin
