apiVersion: v1
kind: Service
metadata:
  name: denoised
spec:
  selector: {app: denoised}
  ports:
    - {name: http, port: 8081, targetPort: http}
