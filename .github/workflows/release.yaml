# A tag such as v1.2.3 publishes the wheel, the three images and the Helm chart.
# Started by hand, it builds them all and publishes nothing.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]
  workflow_dispatch:

permissions:
  contents: read

concurrency: release-${{ github.ref }}

defaults:
  run:
    shell: bash

jobs:
  # tests/deploy/test_release_workflow.py runs this job's steps that have an id.
  packages:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: azure/setup-helm@v4
      - run: python -m pip install --constraint requirements-dev.txt build

      - name: Check that the tag, the package and the chart have one version
        id: names
        run: |
          version=$(sed -n 's/^__version__ = "\(.*\)"$/\1/p' src/mmstitch/__init__.py)
          if [ "$GITHUB_EVENT_NAME" = push ] && [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but the package's version is $version."
            exit 1
          fi
          for field in version appVersion; do
            if ! grep --quiet --fixed-strings --line-regexp "$field: $version" deploy/helm/mmstitch/Chart.yaml; then
              echo "::error::The chart's $field is not the package's version, $version."
              exit 1
            fi
          done
          echo "version=$version" >> "$GITHUB_OUTPUT"
          # An image's name is in lower case.
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"

      - name: Build the source distribution, and the wheel from it
        id: wheel
        run: python -m build --outdir dist

      - name: Package the chart, with this release's images as its default
        id: chart
        env:
          REGISTRY: ${{ steps.names.outputs.registry }}
        run: |
          sed --in-place "s|^  registry: \"\"$|  registry: $REGISTRY|" deploy/helm/mmstitch/values.yaml
          helm lint --strict deploy/helm/mmstitch --set model=any
          helm package deploy/helm/mmstitch --destination dist

      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  images:
    needs: packages
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - {name: mmstitch, file: Dockerfile, module: mmstitch_gateway.app}
          - {name: mmstitch-encoder, file: encoder.Dockerfile, module: mmstitch_encoder.app}
          - {name: mmstitch-vllm, file: vllm.Dockerfile, module: mmstitch_vllm.reader}
    env:
      IMAGE: ${{ needs.packages.outputs.registry }}/${{ matrix.name }}:${{ needs.packages.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Build
        run: |
          docker build --file deploy/docker/${{ matrix.file }} --tag "$IMAGE" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .
      - name: Check that it loads, on a read-only file system
        run: docker run --rm --read-only --tmpfs /tmp --entrypoint python3 "$IMAGE" -c "import ${{ matrix.module }}"
      - name: Push
        if: github.event_name == 'push'
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker push "$IMAGE"

  # Last, so that no chart names an image that is not there.
  publish:
    if: github.event_name == 'push'
    needs: [packages, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      REGISTRY: ${{ needs.packages.outputs.registry }}
    steps:
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - name: Push the chart
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm push dist/*.tgz "oci://$REGISTRY/charts"
      - name: Make the release, with the packages attached
        run: |
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag \
            --notes "See the [changelog]($GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md)."
