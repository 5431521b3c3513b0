FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
# Naming the builder's own target keeps the static flag off build scripts, on x86 and Arm alike.
RUN target="$(rustc -vV | sed -n 's/^host: //p')" \
 && RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --target "$target" \
 && mkdir -p /out/empty \
 && cp "target/$target/release/outernet" /out/outernet

# For config/fleet, where a shell hands the tokens over.
FROM busybox:stable AS with-shell
COPY --from=build /out/outernet /bin/outernet
# A new volume takes its owner from the image's folder.
COPY --from=build --chown=65532:65532 /out/empty /data
COPY --from=build --chown=65532:65532 /out/empty /tokens
COPY --from=build --chown=65532:65532 /out/empty /tmp
USER 65532:65532
ENV OUTERNET_HOME=/data

FROM scratch
COPY --from=build /out/outernet /outernet
# A new volume takes its owner from the image's folder.
COPY --from=build --chown=65532:65532 /out/empty /data
COPY --from=build --chown=65532:65532 /out/empty /tmp
USER 65532:65532
WORKDIR /data
ENV OUTERNET_ADMIN=127.0.0.1:7080
HEALTHCHECK --interval=5s --timeout=4s CMD ["/outernet", "health"]
ENTRYPOINT ["/outernet"]
CMD ["up"]
