# HQ, two relays and three devices that enrol themselves. HQ and each device have a network of
# their own, which only the relays share. In this folder:
#
#   docker compose up --build -d
#   docker compose exec hq outernet status
#   docker compose exec hq outernet call -n @devices/uptime
#   docker compose down --volumes
#
# The volume `tokens` stands for the person who would carry each token to its machine. Real
# machines must not see each other's.

x-node: &node
  build: { context: ../.., target: with-shell }
  read_only: true
  tmpfs: ["/tmp:uid=65532,gid=65532,size=256m"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-member: &member
  <<: *node
  # After a restart, the same token only runs the node.
  entrypoint:
    - sh
    - -c
    - until [ -s "/tokens/$$0" ]; do sleep 0.2; done; exec outernet join - < "/tokens/$$0"

services:
  hq:
    <<: *node
    entrypoint:
      - sh
      - -c
      - |
        [ -e /data/node.toml ] || outernet init --relay R1=r1:7443 --relay R2=r2:7443
        for name in R1 R2 edge-01 edge-02 edge-03; do
          until [ -s "/tokens/$$name" ]; do
            command=$$(outernet invite "$$name") && echo "$${command##* }" > "/tokens/$$name" || sleep 1
          done
        done &
        exec outernet up
    volumes: ["hq:/data", "tokens:/tokens"]
    networks: [office]

  r1:
    <<: *member
    command: [R1]
    volumes: ["r1:/data", "tokens:/tokens:ro"]
    networks: [office, site-1, site-2, site-3]

  r2:
    <<: *member
    command: [R2]
    volumes: ["r2:/data", "tokens:/tokens:ro"]
    networks: [office, site-1, site-2, site-3]

  edge-01:
    <<: *member
    command: [edge-01]
    volumes: ["edge-01:/data", "tokens:/tokens:ro"]
    networks: [site-1]

  edge-02:
    <<: *member
    command: [edge-02]
    volumes: ["edge-02:/data", "tokens:/tokens:ro"]
    networks: [site-2]

  edge-03:
    <<: *member
    command: [edge-03]
    volumes: ["edge-03:/data", "tokens:/tokens:ro"]
    networks: [site-3]

networks:
  office: { internal: true }
  site-1: { internal: true }
  site-2: { internal: true }
  site-3: { internal: true }

volumes:
  hq: {}
  r1: {}
  r2: {}
  edge-01: {}
  edge-02: {}
  edge-03: {}
  tokens: {}
