# The network of config/compose.toml. Each link is a Docker network of its own, so nodes that are
# not neighbours cannot reach each other. It is what `outernet deploy` makes of that file, but
# builds its own image.

x-node: &node
  build: .
  read_only: true
  # `exec` spools its messages here. The mount takes the mode of the image's folder, not its owner.
  tmpfs: ["/tmp:uid=65532,gid=65532,size=256m"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  red:
    <<: *node
    command: up /config/compose.toml --node RED
    volumes: ["./config:/config:ro", "red:/data"]
    ports:
      - "127.0.0.1:${OUTERNET_PORT:-7104}:7104"
    networks:
      red-door:
        aliases: [red-door]
      red-yellow: {}
      red-green: {}
      red-blue: {}

  yellow:
    <<: *node
    command: up /config/compose.toml --node YELLOW
    volumes: ["./config:/config:ro", "yellow:/data"]
    networks: [red-yellow]

  green:
    <<: *node
    command: up /config/compose.toml --node GREEN
    volumes: ["./config:/config:ro", "green:/data"]
    networks: [red-green]

  blue:
    <<: *node
    command: up /config/compose.toml --node BLUE
    volumes: ["./config:/config:ro", "blue:/data"]
    networks: [red-blue, blue-white]

  white:
    <<: *node
    command: up /config/compose.toml --node WHITE
    volumes: ["./config:/config:ro", "data:/data"]
    networks: [blue-white]

networks:
  # A container on internal networks alone cannot publish a port.
  red-door: {}
  red-yellow: { internal: true }
  red-green: { internal: true }
  red-blue: { internal: true }
  blue-white: { internal: true }

# Each node's store, and in `data` WHITE's inbox too.
volumes:
  red: {}
  yellow: {}
  green: {}
  blue: {}
  data: {}
