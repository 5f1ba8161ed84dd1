# Control, two shards and a proxy, each database in its own container.
#   export RINGWAY_TOKEN=$(openssl rand -hex 24) POSTGRES_PASSWORD=$(openssl rand -hex 24)
#   docker compose -f deploy/compose.yaml up --build --detach
#   ringway apply deploy/compose-topology.json
name: ringway

x-postgres: &postgres
  image: postgres:17
  restart: unless-stopped
  environment:
    POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a secret}

x-ringway: &ringway
  build: { context: .., dockerfile: deploy/Dockerfile }
  restart: unless-stopped
  stop_grace_period: 40s
  environment:
    RINGWAY_TOKEN: ${RINGWAY_TOKEN:?set it to a secret}
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a secret}

services:
  control-db: { <<: *postgres, volumes: ["control-db:/var/lib/postgresql/data"] }
  a-db: { <<: *postgres, volumes: ["a-db:/var/lib/postgresql/data"] }
  b-db: { <<: *postgres, volumes: ["b-db:/var/lib/postgresql/data"] }

  control:
    <<: *ringway
    command: control --listen 0.0.0.0:7000 --advertise http://control:7000 --database-url postgres://postgres@control-db/postgres
    ports: ["127.0.0.1:7000:7000"]
  a:
    <<: *ringway
    command: shard --listen 0.0.0.0:7100 --advertise http://a:7100 --database-url postgres://postgres@a-db/postgres
  b:
    <<: *ringway
    command: shard --listen 0.0.0.0:7100 --advertise http://b:7100 --database-url postgres://postgres@b-db/postgres
  proxy:
    <<: *ringway
    command: proxy --listen 0.0.0.0:7001 --advertise http://proxy:7001 --control http://control:7000
    ports: ["127.0.0.1:7001:7001"]
    volumes: ["proxy-cache:/var/lib/ringway"]

volumes: { control-db: {}, a-db: {}, b-db: {}, proxy-cache: {} }
