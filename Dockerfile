# docker build --target operator .
# docker build --target trainer .                           (PyPI's CUDA torch)
# docker build --target trainer --build-arg DEVICE=cpu .
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS venv
# Pods have a read-only root and cannot cache bytecode, and the official image ships its standard library without any.
RUN python -m venv /opt/venv \
 && python -m compileall -q -x '/(tests?|site-packages)/' "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# kopf and torch ask for the user's name, and fail under a uid with no passwd entry unless USER is set.
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 USER=tunelet HOME=/tmp

# The images copy these lists and not pyproject.toml, so that editing a linter's settings does not reinstall torch.
FROM venv AS lists
COPY pyproject.toml constraints.txt /src/
RUN mkdir /lists && cd /lists && cp /src/constraints.txt . && python -c 'import pathlib, tomllib; \
toml = tomllib.loads(pathlib.Path("/src/pyproject.toml").read_text()); project = toml["project"]; \
lists = {name: project["dependencies"] + extra for name, extra in project["optional-dependencies"].items()}; \
lists["build"] = toml["build-system"]["requires"]; \
[pathlib.Path(name + ".txt").write_text("\n".join(lines)) for name, lines in lists.items()]'

FROM lists AS wheel
RUN pip install --no-cache-dir -c /lists/constraints.txt -r /lists/build.txt
COPY . /src/
RUN cd /src && python -m hatchling build --target wheel \
 && pip install --no-cache-dir --no-index --no-deps --root /installed dist/*.whl

FROM venv AS operator
COPY --from=lists /lists/constraints.txt /lists/operator.txt /opt/lists/
RUN pip install --no-cache-dir -c /opt/lists/constraints.txt -r /opt/lists/operator.txt
USER 65532
CMD ["python", "-m", "tunelet_operator"]
COPY --from=wheel /installed/opt/venv /opt/venv

FROM venv AS trainer
COPY --from=lists /lists/constraints.txt /lists/trainer.txt /lists/liger.txt /opt/lists/
ARG DEVICE=cuda
# PyPI has no CPU build of torch for x86-64. pip's configuration may offer one; otherwise uv knows where to get it.
# Triton compiles a launcher in C when a kernel is first called.
RUN set -e; \
    torch="$(grep '^torch==' /opt/lists/constraints.txt)"; \
    case "$DEVICE" in \
      cuda) more="-r /opt/lists/liger.txt"; \
            apt-get update; apt-get install -y --no-install-recommends gcc libc6-dev; rm -r /var/lib/apt/lists ;; \
      cpu) if ! pip install --no-cache-dir --no-deps "$torch+cpu"; then \
             pip install --no-cache-dir --target /tmp/uv uv; \
             /tmp/uv/bin/uv pip install --no-cache --no-deps --compile-bytecode \
               --python /opt/venv/bin/python --torch-backend cpu "$torch"; \
             rm -r /tmp/uv; \
           fi ;; \
      *) echo "DEVICE must be cuda or cpu, not '$DEVICE'" >&2; exit 1 ;; \
    esac; \
    pip install --no-cache-dir -c /opt/lists/constraints.txt -r /opt/lists/trainer.txt $more
# Some clusters, GKE among them, mount the GPU driver here and leave it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532
COPY --from=wheel /installed/opt/venv /opt/venv
