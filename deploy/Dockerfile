# Build it from the top of the checkout: docker build -f deploy/Dockerfile -t tfdbg-broker .
FROM node:26-trixie-slim AS node

# Not slim, which lacks libraries that Node needs.
FROM python:3.15-trixie AS build
COPY --from=node /usr/local/bin /usr/local/bin
COPY --from=node /usr/local/lib/node_modules /usr/local/lib/node_modules
WORKDIR /source
COPY . .
RUN python -m venv /opt/tfdbg-broker
RUN /opt/tfdbg-broker/bin/pip wheel --no-deps --wheel-dir dist .
RUN /opt/tfdbg-broker/bin/pip install --constraint deploy/constraints.txt "$(echo dist/*.whl)[s3]"

# The services need neither Node nor a machine-learning framework.
FROM python:3.15-slim-trixie
COPY --from=build /opt/tfdbg-broker /opt/tfdbg-broker
ENV PATH=/opt/tfdbg-broker/bin:$PATH
RUN useradd --uid 10001 --create-home tfdbg && install -d -o tfdbg -g tfdbg -m 0700 /data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 6006 6064
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
  CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://localhost:6006/healthz')"]
ENTRYPOINT ["tfdbg-broker"]
CMD ["up", "--store", "/data/store", "--host", "0.0.0.0", "--debugger-host", "0.0.0.0"]
