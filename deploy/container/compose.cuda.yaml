# Goes after compose.yaml, on a host with NVIDIA's container toolkit.
services:
  slabserve:
    image: slabserve:cuda
    build:
      args:
        CUDA: "1"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
