# The pods' identity on S3, so that no key is stored anywhere. Replace ACCOUNT.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ray-caption
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT:role/ray-caption
---
# With an account of our own, we must grant what Ray's autoscaler needs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ray-caption-autoscaler
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ray-caption-autoscaler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ray-caption-autoscaler}
subjects:
  - {kind: ServiceAccount, name: ray-caption}
