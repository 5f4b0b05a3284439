FROM python:3.15-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv --without-pip /opt/unstall \
 && python -m pip --python /opt/unstall/bin/python install --no-cache-dir --constraint constraints.txt .

FROM python:3.15-slim
COPY --from=build /opt/unstall /opt/unstall
ENV PATH=/opt/unstall/bin:$PATH UNSTALL_HOST=0.0.0.0
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8484
HEALTHCHECK --interval=30s --timeout=10s --start-period=15s CMD ["python", "-m", "unstall.commands.health"]
ENTRYPOINT ["unstall"]
CMD ["serve"]
