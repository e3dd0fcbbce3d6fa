# `buf generate` writes the stubs into gen/. In a module of your own, change the prefix.
version: v2
inputs:
  - directory: ../../proto
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example.com/ask/gen
plugins:
  - {local: protoc-gen-go, out: gen, opt: paths=source_relative}
  - {local: protoc-gen-go-grpc, out: gen, opt: paths=source_relative}
