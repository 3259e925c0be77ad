apiVersion: v1
kind: Service
metadata:
  name: slabserve
spec:
  selector: {app: slabserve}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
