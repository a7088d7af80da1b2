# A node cache for pods that may not use hostPath. One claim gives each pod the folder of its own node.
# Set the path and the nodes. The folder must exist on each of them.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: node-cache
spec:
  capacity: {storage: 500Gi}  # Nothing enforces this. Set nodeCache.size.
  accessModes: [ReadWriteOnce]  # A local volume is never attached, so any number of nodes can mount it.
  storageClassName: ""
  local: {path: /mnt/nvme/modelstage}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: node-cache
spec:
  volumeName: node-cache
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  resources:
    requests: {storage: 500Gi}
