name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  images:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false # the build copies .git
      - name: Make room for the CUDA toolchain
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: docker build --target "$TARGET" -t denoised .
      - name: The image computes
        run: >
          docker run --rm -v "$PWD/tests/data:/data:ro" denoised
          check -m /data/toy-canvas.gguf --no-require-gpu
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Publish
        run: |
          for tag in "$GITHUB_REF_NAME-$TARGET" "$TARGET"; do
            name="ghcr.io/${GITHUB_REPOSITORY,,}:$tag"
            docker tag denoised "$name"
            docker push "$name"
          done
  wheels:
    runs-on: ubuntu-22.04 # its C library is the oldest that the wheel then runs with
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/build-wheels dist
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*.whl
        env:
          GH_TOKEN: ${{ github.token }}
