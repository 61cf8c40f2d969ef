# Make the files in secrets/ first, as docs/deployment.md shows. Then: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: crawlgate

resources:
  - namespace.yaml
  - gate.yaml
  - valkey.yaml
  - crawler.yaml
  - network-policies.yaml

images:
  # Set newName to where you have pushed the image.
  - name: crawlgate
    newTag: 0.3.0

configMapGenerator:
  - name: gate-settings
    files: [crawlgate.toml]
  - name: gate-ca-certificate
    files: [secrets/ca.pem]

secretGenerator:
  - name: gate-ca
    files: [secrets/ca.pem, secrets/ca.key]
  - name: passwords
    files: [secrets/crawler, secrets/valkey, secrets/admin]
