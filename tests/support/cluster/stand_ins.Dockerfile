# Stand-ins for the images of a registry, made from a debootstrap tree.
FROM scratch AS python
ADD debian.tar /
ENV PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
# Python's own image has its packages, `python` and `pip` under /usr/local.
RUN python3 -m venv /usr/local

FROM python AS redis
RUN apt-get update && apt-get install -y --no-install-recommends redis-server
WORKDIR /data
CMD ["redis-server"]

FROM scratch AS pause
COPY catatonit /pause
USER 65535:65535
ENTRYPOINT ["/pause", "-P"]
