# A Ray head, two workers and the front end: docker compose -f docker/compose.cluster.yaml up
# Compose stops a service before those it depends on, so the workers outlive the front end's drain.
name: aiodag-cluster

include:
  - monitoring/compose.yaml

x-ray-environment: &ray-environment
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}

x-node: &node
  image: aiodag-serve:cpu
  pull_policy: never  # The front end builds it.
  environment:
    <<: *ray-environment
    HF_TOKEN:
  # Actors read a model from the folder into which the front end fetched it.
  volumes:
    - models:/models
    - ${APP_DIR:-../examples}:/app:ro
  shm_size: 256m  # For Ray's object store.
  healthcheck:
    test: [CMD, bash, -c, ": </dev/tcp/$$HOSTNAME/6380"]
    interval: 5s
    timeout: 3s
    start_period: 2m
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  ulimits:
    nofile: 65536

services:
  head:
    <<: *node
    command: >-
      ray start --block --head --port=6379 --node-manager-port=6380 --num-cpus=0 --num-gpus=0
      --include-dashboard=false --disable-usage-stats --object-store-memory=100000000

  worker:
    <<: *node
    command: ray start --block --address=head:6379 --node-manager-port=6380 --object-store-memory=100000000
    deploy:
      replicas: ${WORKERS:-2}
    depends_on:
      head:
        condition: service_healthy

  aiodag:
    extends:
      file: compose.yaml
      service: aiodag
    command: aiodag-on-ray
    environment:
      <<: *ray-environment
      RAY_ADDRESS: head:6379
      WAIT_FOR_WORKERS: ${WORKERS:-2}
    shm_size: 256m
    depends_on:
      worker:
        condition: service_healthy

volumes:
  models:
