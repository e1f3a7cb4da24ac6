# docker build -t my-shop .
# docker run -d --name my-shop --init --restart always --stop-timeout 60 -p 127.0.0.1:8787:8787 \
#     -v purvey-data:/app/purvey-data -e PURVEY_PUBLIC_URL=https://shop.example.com my-shop
# docker exec -it my-shop purvey publish
FROM python:3.13 AS build
# To use a mirror of PyPI, add --build-arg PIP_INDEX_URL=https://...
ARG PIP_INDEX_URL
WORKDIR /app
RUN pip install --no-cache-dir uv && python -m venv /opt/venv
COPY layers/requirements.lock layers/
COPY layers/core layers/core
COPY layers/service/requirements.txt layers/service/
RUN sed 's/^purvey @/purvey[cli,postgres] @/' layers/core/requirements.txt | uv pip install \
    --python /opt/venv ${PIP_INDEX_URL:+--default-index "$PIP_INDEX_URL"} --no-cache --compile-bytecode \
    -r - -r layers/service/requirements.txt -c layers/requirements.lock

FROM python:3.13-slim
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 1000 purvey && install -d -o purvey -m 700 /app /app/purvey-data
WORKDIR /app
COPY --chown=purvey . .
USER purvey
VOLUME /app/purvey-data
EXPOSE 8787
HEALTHCHECK CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8787/healthz', trust_env=False).raise_for_status()"]
CMD ["purvey", "serve", "--host", "0.0.0.0"]
