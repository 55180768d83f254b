# Gives the one container this machine's GPUs: docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up
services:
  aiodag:
    image: aiodag-serve:cuda
    build:
      target: cuda
    shm_size: 1g  # For NCCL.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
