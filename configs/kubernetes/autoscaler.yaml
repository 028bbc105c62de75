# Scales on the depth of the queue. It needs an adapter, such as prometheus-adapter, that offers
# denoised_requests_waiting as a pod metric. Requests queue only once memory is full, unless
# DENOISED_MAX_CONCURRENT limits how many run at once.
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
        metric: {name: denoised_requests_waiting}
        target: {type: AverageValue, averageValue: "2"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900 # a pod takes minutes to come back
