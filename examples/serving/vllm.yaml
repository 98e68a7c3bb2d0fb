# Serves an adapter beside its base model with vLLM. The adapter is an image that output.publish has pushed from final/.
# This manifest has not been run: see docs/serving.md#what-has-been-run.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: alerts
spec:
  selector:
    matchLabels: {app: alerts}
  template:
    metadata:
      labels: {app: alerts}
    spec:
      enableServiceLinks: false # A Service named vllm would otherwise set VLLM_PORT.
      imagePullSecrets: [{name: registry-login}]
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          # Take the arguments from the model card, which has the base model's revision and the adapter's rank.
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args:
            - --tokenizer=/mnt/adapter
            - --generation-config=/mnt/adapter
            - --enable-lora
            - --lora-modules=alerts=/mnt/adapter
            - --max-lora-rank=8
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 2, memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: adapter, mountPath: /mnt/adapter, subPath: models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: adapter
          image: {reference: "registry.example.com/team/alerts-lora:v1"} # Or by its digest in status.published.
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: alerts
spec:
  selector: {app: alerts}
  ports: [{name: http, port: 80, targetPort: http}]
