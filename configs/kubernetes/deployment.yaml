# kubectl create secret generic denoised --from-file=keys
# kubectl apply -f configs/kubernetes/
apiVersion: apps/v1
kind: Deployment
metadata:
  name: denoised
spec:
  # A pod ends before its successor starts, so that an update needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: denoised}
  template:
    metadata:
      labels: {app: denoised}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8081"
    spec:
      # Longer than the pause below and the drain together.
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: denoised
          image: denoised:cuda # push it to your own registry, and name that here
          env:
            - {name: DENOISED_HF_REPO, value: diffusiongemma}
            - {name: DENOISED_API_KEY_FILE, value: /secrets/keys}
            - {name: DENOISED_PUBLIC_METRICS, value: "true"}
            - {name: DENOISED_DRAIN_TIMEOUT, value: "120"}
            - {name: DENOISED_QUEUE_TIMEOUT_MS, value: "120000"}
          ports:
            - {name: http, containerPort: 8081}
          resources:
            # The model's 17 GB count as ephemeral storage.
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: "1"}
          # /livez answers while the model downloads, so no start-up probe is needed.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"] # until routers have stopped sending
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: keys, mountPath: /secrets, readOnly: true}
      volumes:
        # Each new pod downloads the model. A ReadWriteMany claim here would spare it that.
        - name: models
          emptyDir: {}
        - name: keys
          secret: {secretName: denoised}
