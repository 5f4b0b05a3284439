# Without the admin port, so that exposing this Service never exposes the status page.
apiVersion: v1
kind: Service
metadata:
  name: unstall
spec:
  ports:
    - {name: http, port: 8484, targetPort: http}
