# The settings that `settings` may not hold, and what to do instead.
model: use model
revision: use revision
backend: use backend
backend-url: use vllm.url
redis-url: use redis.url
store-url: use store.url or store.volume

api-keys: use secrets.apiKeys
admin-keys: use secrets.adminKeys
backend-api-key: use secrets.vllmApiKey
redis-password: use secrets.redisPassword

tls-cert: use tls.gatewaySecret or tls.internalSecret
tls-key: use tls.gatewaySecret or tls.internalSecret
tls-client-ca: use tls.internalSecret, or MMSTITCH_TLS_CLIENT_CA in gateway.env
peer-tls-ca: use tls.internalSecret
peer-tls-cert: use tls.internalSecret
peer-tls-key: use tls.internalSecret

port: the chart's Services and policies fix the ports
monitor-port: the chart's Services and policies fix the ports
connector-port: the chart's Services and policies fix the ports
tokenizer: the gateway uses the release's tokenizers
encoder: the gateway uses the release's encoders
device: use encoder.gpus
