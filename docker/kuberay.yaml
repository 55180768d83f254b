# A Ray cluster, and a front end that joins it. It needs the KubeRay operator, the image and a Secret: see
# docs/deployment.md. The front end is a Deployment of its own, so that replacing it sends SIGTERM to nothing else.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: aiodag
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      num-gpus: "0"
      node-manager-port: "6380"
      object-store-memory: "100000000"
      include-dashboard: "false"
      disable-usage-stats: "true"
    template:
      spec:
        enableServiceLinks: false
        terminationGracePeriodSeconds: 60
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: aiodag-serve:cpu
            env: &ray-environment
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: aiodag-keys, key: ray-token}
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              requests: {cpu: 500m, memory: 2Gi}
              limits: {memory: 2Gi}
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            # KubeRay's own probes ask Ray's dashboard agent, which the image lacks. These ask the raylet.
            startupProbe: &raylet-starts
              tcpSocket: {port: 6380}
              periodSeconds: 2
              failureThreshold: 90
            readinessProbe: &raylet-answers
              tcpSocket: {port: 6380}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 6
            livenessProbe: *raylet-answers
            # Where all pods are deleted at once, Ray and the actors stay until the front end has drained.
            lifecycle: &outlive-the-drain
              preStop:
                exec: {command: [sleep, "50"]}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        node-manager-port: "6380"
        object-store-memory: "100000000"
      template:
        spec:
          enableServiceLinks: false
          terminationGracePeriodSeconds: 60
          securityContext: *pod-security
          containers:
            - name: ray
              image: aiodag-serve:cpu
              env: *ray-environment
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              securityContext: *container-security
              startupProbe: *raylet-starts
              readinessProbe: *raylet-answers
              livenessProbe: *raylet-answers
              lifecycle: *outlive-the-drain
              volumeMounts:
                - {name: models, mountPath: /models}
          volumes:
            - name: models
              persistentVolumeClaim: {claimName: aiodag-models}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aiodag
spec:
  replicas: 1
  # The new front end is ready before the old one drains, so the workers need room for two sets of actors.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: aiodag}
  template:
    metadata:
      labels: {app: aiodag}
    spec:
      # Otherwise the Service below would set AIODAG_PORT to a tcp:// address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # 5 s of preStop, 30 s of drain, and 15 s for the actors to stop.
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: aiodag
          image: aiodag-serve:cpu
          args: [aiodag-on-ray]
          env:
            - {name: AIODAG_TARGET, value: "first_graph.py:graph"}
            - {name: AIODAG_DRAIN_TIMEOUT, value: "30"}
            - name: AIODAG_API_KEY
              valueFrom:
                secretKeyRef: {name: aiodag-keys, key: api-key}
            - name: AIODAG_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: aiodag-keys, key: admin-key, optional: true}
            - {name: AIODAG_WORKERS, value: "2"}
            - {name: RAY_ADDRESS, value: "aiodag-head-svc:6379"}
            - {name: WAIT_FOR_WORKERS, value: "2"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: aiodag-keys, key: ray-token}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Nothing answers until the workers have joined and the model is fetched. This allows 15 minutes.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # The Service goes on sending requests for a moment, and after SIGTERM they would get a 503.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: aiodag-models}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: aiodag
spec:
  selector: {app: aiodag}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Actors read a model from the folder into which the front end fetched it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: aiodag-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
