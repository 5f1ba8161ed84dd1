# kubectl create secret generic ringway --from-literal=token=$(openssl rand -hex 24)
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [control.yaml, shard-a.yaml, proxy.yaml]
images:
  # Set newName to where you have pushed the image.
  - { name: ringway, newName: ringway, newTag: 0.1.0 }
