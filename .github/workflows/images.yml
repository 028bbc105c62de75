name: Images
on:
  push:
    branches: [main]
    paths:
      - Dockerfile
      - .dockerignore
      - pyproject.toml
      - scripts/image/**
      - src/denoised/install/lean_llama.cmake
      - .github/workflows/images.yml
  workflow_dispatch:
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda]
    steps:
      - uses: actions/checkout@v4
      - run: docker run --rm -i hadolint/hadolint < Dockerfile
      - name: Make room for the CUDA toolchain
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: docker build --target ${{ matrix.target }} --build-arg CUDA_ARCHITECTURES=89 -t denoised .
      - name: The image computes
        run: >
          docker run --rm -v "$PWD/tests/data:/data:ro" denoised
          check -m /data/toy-canvas.gguf --no-require-gpu
