# Every pod of the namespace that is neither a gate nor Valkey counts as a crawler, so that a
# forgotten label opens nothing.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: crawlers
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: NotIn, values: [gate, valkey]}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app: gate}
      ports:
        - {port: 3128}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gate
spec:
  podSelector:
    matchLabels: {app: gate}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - {port: 3128}
    # For Prometheus. All but the health checks need the token.
    - from:
        - namespaceSelector: {}
      ports:
        - {port: 3129}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: valkey
spec:
  podSelector:
    matchLabels: {app: valkey}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: gate}
      ports:
        - {port: 6379}
