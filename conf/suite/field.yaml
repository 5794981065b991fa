# Attacks as they arrive at a service.
defaults:
  - /attack@attacks.upload: upload
  - /attack@attacks.jpeg: upload
  - /attack@attacks.jpeg_proof: upload
  - /attack@attacks.webp: upload
  - /attack@attacks.patch: patch
  - /attack@attacks.sparse: sparse
  - /attack@attacks.smooth: smooth
  - /attack@attacks.brightness: brightness
  - /attack@attacks.colour: colour
  - /attack@attacks.transfer: transfer
  - /attack@attacks.rays: rays
  - _self_

attacks:
  jpeg:
    upload: {scale: 1}
  jpeg_proof:
    upload: {scale: 1, survive: true}
  webp:
    upload: {scale: 1, format: WEBP}
