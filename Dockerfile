# docker build --target cpu -t denoised:cpu .
# docker build --target cuda -t denoised:cuda .
ARG CUDA_VERSION=12.8.1
# A base needs apt, Python 3.11 or later, and GCC 14.
ARG BASE_IMAGE=ubuntu:24.04
ARG CUDA_BUILD_IMAGE=nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04
ARG CUDA_BASE_IMAGE=nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04

FROM ${BASE_IMAGE} AS cpu-build
WORKDIR /src
COPY scripts/image scripts/image
RUN scripts/image/install-packages build-essential g++-14 git python3-venv
COPY pyproject.toml src/denoised/install/lean_llama.cmake ./
RUN scripts/image/build-llama /opt/denoised
# With .git, if there is one, which gives the version.
COPY . .
RUN /opt/denoised/bin/pip install --no-cache-dir .

FROM ${CUDA_BUILD_IMAGE} AS cuda-build
# T4, A100, RTX 30, RTX 40, H100 and RTX 50. Naming only yours makes the build much shorter.
ARG CUDA_ARCHITECTURES="75;80;86;89;90;120a"
WORKDIR /src
COPY scripts/image scripts/image
RUN scripts/image/install-packages build-essential g++-14 git python3-venv
COPY pyproject.toml src/denoised/install/lean_llama.cmake ./
RUN CMAKE_ARGS="-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}" \
    scripts/image/build-llama /opt/denoised
# With .git, if there is one, which gives the version.
COPY . .
RUN /opt/denoised/bin/pip install --no-cache-dir .

FROM ${CUDA_BASE_IMAGE} AS cuda
COPY scripts/image /opt/image
RUN /opt/image/install-packages && useradd --uid 10001 denoised && install -d -o 10001 /models
COPY --from=cuda-build /opt/denoised /opt/denoised
# Without --gpus all, it would otherwise run on the CPU, a hundred times slower.
ENV DENOISED_REQUIRE_GPU=true
# GKE mounts the driver here, and CUDA's images no longer look there.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH}:/usr/local/nvidia/lib64
# For a card that has no kernels in the image, the driver compiles them. The volume keeps them.
ENV CUDA_CACHE_PATH=/models/cuda-cache CUDA_CACHE_MAXSIZE=4294967296
ENV PATH=/opt/denoised/bin:$PATH DENOISED_DEFAULT_HOST=0.0.0.0 XDG_CACHE_HOME=/models
USER 10001
WORKDIR /models
VOLUME /models
EXPOSE 8081
HEALTHCHECK --start-period=60m CMD ["/opt/image/healthcheck"]
ENTRYPOINT ["denoised"]
CMD ["serve"]

FROM ${BASE_IMAGE} AS cpu
COPY scripts/image /opt/image
RUN /opt/image/install-packages && useradd --uid 10001 denoised && install -d -o 10001 /models
COPY --from=cpu-build /opt/denoised /opt/denoised
ENV PATH=/opt/denoised/bin:$PATH DENOISED_DEFAULT_HOST=0.0.0.0 XDG_CACHE_HOME=/models
USER 10001
WORKDIR /models
VOLUME /models
EXPOSE 8081
HEALTHCHECK --start-period=60m CMD ["/opt/image/healthcheck"]
ENTRYPOINT ["denoised"]
CMD ["serve"]
