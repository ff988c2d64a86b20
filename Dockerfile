# See docs/deployment.md, which also says how far this has been tried.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
# PyPI's torch brings gigabytes of CUDA libraries. For a GPU, pass --build-arg TORCH_INDEX=
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /src/
RUN python -m venv /opt/tercet && /opt/tercet/bin/pip install --no-cache-dir \
    ${TORCH_INDEX:+--index-url $TORCH_INDEX} --constraint /src/constraints.txt torch
COPY pyproject.toml CMakeLists.txt README.md LICENSE /src/
COPY engine /src/engine
COPY kernels /src/kernels
COPY server /src/server
RUN /opt/tercet/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src \
    && /opt/tercet/bin/python -c "import tercet_kernels.cpu._native"

FROM python:3.12-slim
# Triton compiles a small launcher when it first runs.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home tercet && install -d -o tercet -m 700 /data
COPY --from=build /opt/tercet /opt/tercet
USER tercet
ENV PATH=/opt/tercet/bin:$PATH TERCET_HOST=0.0.0.0 TERCET_CACHE_DIR=/data/tercet HF_HOME=/data/huggingface
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["tercet"]
CMD ["serve"]
