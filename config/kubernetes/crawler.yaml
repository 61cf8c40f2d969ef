# An example, which runs only when asked to:
#     kubectl -n crawlgate create job crawl --from cronjob/crawler
apiVersion: batch/v1
kind: CronJob
metadata:
  name: crawler
spec:
  schedule: "@daily"
  suspend: true
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10002
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: crawler
              image: curlimages/curl
              command: [curl, -sS, --fail-with-body]
              args: [https://example.com/]
              env:
                - name: PASSWORD
                  valueFrom:
                    secretKeyRef: {name: passwords, key: crawler}
                - {name: http_proxy, value: "http://crawler:$(PASSWORD)@gate:3128"}
                - {name: https_proxy, value: "http://crawler:$(PASSWORD)@gate:3128"}
                - {name: CURL_CA_BUNDLE, value: /run/crawlgate/ca.pem}
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: ca, mountPath: /run/crawlgate, readOnly: true}
          volumes:
            - name: ca
              configMap: {name: gate-ca-certificate}
