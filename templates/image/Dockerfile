ARG BASE_IMAGE={{ base_image }}

FROM ${BASE_IMAGE} AS build
USER root
{% if needs_compiler %}
RUN {{ install_compiler }}
{% endif %}
RUN python3 -m venv /opt/llama
ENV PATH=/opt/llama/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /build
COPY wheels wheels
COPY requirements.txt constraints.txt ./
# Pip's settings and certificates can hold secrets, so they are mounted for each step, and enter no layer.
{% set pip = "--mount=type=secret,id=pip,target=/etc/pip.conf --mount=type=secret,id=certificates" %}
{% set install = "pip install --find-links wheels -c constraints.txt" %}
{% if torch %}
RUN {{ pip }} \
{% for source in torch_sources %}
    {{ [install, torch, source] | select | join(" ") }}{{ "" if loop.last else " || \\" }}
{% endfor %}
{% endif %}
RUN {{ pip }} \
    {{ [install, "-r requirements.txt", torch_sources[0]] | select | join(" ") }}
COPY source source
RUN {{ pip }} \
    pip install --find-links wheels --no-deps ./source
{% if needs_compiler %}
RUN python -c "from llama_wizard.providers.reference.kernels.cpu import library; raise SystemExit(library.load_fault())"
{% endif %}

FROM ${BASE_IMAGE}
USER root
{% if is_for_gpu %}
# Triton compiles its launchers at run time, with Python's headers.
RUN {{ install_compiler }}
RUN test -e "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || \
    (apt-get update && apt-get install -y --no-install-recommends python3-dev && rm -rf /var/lib/apt/lists/*)
{% endif %}
# Any user may write to /data, so that a container can run as the owner of the mounted weights.
RUN echo "llama:x:10001:10001::/data:/bin/false" >> /etc/passwd && mkdir -p /data /etc/llama && chmod 1777 /data
COPY --from=build /opt/llama /opt/llama
COPY --chmod=644 distribution.yaml /etc/llama/distribution.yaml
ENV PATH=/opt/llama/bin:$PATH HOME=/data USER=llama LLAMA_WIZARD_HOME=/data/llama-wizard HF_HOME=/data/huggingface \
    LLAMA_HEALTH_URL=http://127.0.0.1:{{ port }}/health
USER 10001:10001
WORKDIR /data
EXPOSE {{ port }}
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m CMD ["python", "-c", "import os, urllib.request as r; r.build_opener(r.ProxyHandler(dict())).open(os.environ['LLAMA_HEALTH_URL'])"]
ENTRYPOINT ["python", "-m", "llama_wizard"]
CMD ["serve", "/etc/llama/distribution.yaml"]
