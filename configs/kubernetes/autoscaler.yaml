# Scales on the requests that run and on those that wait, which they do only once memory is full.
# It needs an adapter, such as prometheus-adapter, that offers both as pod metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: denoised
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: denoised}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: denoised_requests_running}
        target: {type: AverageValue, averageValue: "6"}
    - type: Pods
      pods:
        metric: {name: denoised_requests_waiting}
        target: {type: AverageValue, averageValue: "2"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900 # a pod takes minutes to come back
