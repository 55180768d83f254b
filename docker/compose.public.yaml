# After compose.yaml or compose.cluster.yaml, this publishes the server on every interface. It needs a key.
services:
  aiodag:
    environment:
      AIODAG_API_KEY: ${AIODAG_API_KEY:?a server that other machines can reach needs a key}
    ports: !override
      - ${AIODAG_PORT:-8000}:8000
