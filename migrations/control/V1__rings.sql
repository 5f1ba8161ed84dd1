CREATE TABLE rings (
    name       text    PRIMARY KEY,
    id         text    NOT NULL UNIQUE,
    version    bigint  NOT NULL,
    digest     bigint  NOT NULL,
    -- The lowest vnode id that has never been used.
    next_vnode bigint  NOT NULL,
    topology   json    NOT NULL,
    grp        text    NOT NULL,
    -- An operation has brought the ring to its topology.
    settled    boolean NOT NULL DEFAULT false,
    -- What pnodes were called in an imported fash ring.
    aliases    json    NOT NULL DEFAULT '{}',
    -- Why no version may be issued: something has seen a later one.
    halted     text
);

-- `delta` leads from the version before, or is the whole ring.
CREATE TABLE ring_versions (
    ring_id      text        NOT NULL REFERENCES rings (id) ON DELETE CASCADE,
    version      bigint      NOT NULL,
    at           timestamptz NOT NULL,
    digest       bigint      NOT NULL,
    is_whole     boolean     NOT NULL,
    delta        bytea       NOT NULL,
    summary      text        NOT NULL,
    operation    bigint,
    requested_by text        NOT NULL,
    reason       text        NOT NULL,
    PRIMARY KEY (ring_id, version)
);
CREATE INDEX ring_versions_whole ON ring_versions (ring_id, version) WHERE is_whole;

-- Each pnode's database, and the last change that it confirmed.
CREATE TABLE members (
    ring_id     text   NOT NULL REFERENCES rings (id) ON DELETE CASCADE,
    pnode       text   NOT NULL,
    database_id text   NOT NULL UNIQUE,
    serial      bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (ring_id, pnode)
);

-- A manager's every write is conditional on `epoch`, which rises with each new owner or order, and
-- on `turn`, which rises with each step.
CREATE TABLE operations (
    id            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    ring_id       text        NOT NULL,
    ring          text        NOT NULL,
    grp           text        NOT NULL,
    kind          text        NOT NULL,
    work          json        NOT NULL,
    memo          json        NOT NULL DEFAULT '{}',
    state         text        NOT NULL DEFAULT 'running',
    ordered       text,
    detail        text        NOT NULL DEFAULT '',
    held          json,
    tuning        json        NOT NULL,
    progress      json        NOT NULL,
    owner         text,
    epoch         bigint      NOT NULL DEFAULT 0,
    turn          bigint      NOT NULL DEFAULT 0,
    requested_by  text        NOT NULL,
    reason        text        NOT NULL,
    warnings      text[]      NOT NULL,
    created_at    timestamptz NOT NULL DEFAULT now(),
    progressed_at timestamptz NOT NULL DEFAULT now(),
    finished_at   timestamptz
);
CREATE INDEX operations_unfinished ON operations (id) WHERE finished_at IS NULL;

CREATE TABLE moves (
    operation bigint NOT NULL REFERENCES operations ON DELETE CASCADE,
    vnode     bigint NOT NULL,
    source    text   NOT NULL,
    target    text   NOT NULL,
    phase     text   NOT NULL DEFAULT 'pending',
    PRIMARY KEY (operation, vnode)
);

-- `wants` maps ring ids to ranges. A claim is granted whole or not at all, lowest ticket first.
CREATE TABLE claims (
    operation bigint  PRIMARY KEY REFERENCES operations ON DELETE CASCADE,
    ticket    bigint  GENERATED ALWAYS AS IDENTITY,
    wants     jsonb   NOT NULL,
    granted   boolean NOT NULL
);

CREATE TABLE managers (
    id          text        PRIMARY KEY,
    incarnation text        NOT NULL,
    url         text        NOT NULL,
    grp         text        NOT NULL,
    protocol    integer     NOT NULL,
    expires_at  timestamptz NOT NULL,
    is_primary  boolean     NOT NULL DEFAULT false
);
CREATE UNIQUE INDEX managers_one_primary ON managers (grp) WHERE is_primary;

CREATE TABLE proxies (
    ring_id      text        NOT NULL REFERENCES rings (id) ON DELETE CASCADE,
    id           text        NOT NULL,
    url          text        NOT NULL,
    protocol     integer     NOT NULL,
    ring_version bigint      NOT NULL,
    last_poll_at timestamptz NOT NULL DEFAULT now(),
    live         boolean     NOT NULL DEFAULT true,
    PRIMARY KEY (ring_id, id)
);

-- Proxies that hold a version which this database does not know. Recovery starts above them.
CREATE TABLE sightings (
    ring    text   NOT NULL,
    url     text   NOT NULL,
    ring_id text   NOT NULL,
    version bigint NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (ring, url)
);

-- When a manager last beat, and when the beats began again after a gap. Nobody expires until a
-- whole lease after that.
CREATE TABLE uptime (
    only_row boolean     PRIMARY KEY DEFAULT true CHECK (only_row),
    beat_at  timestamptz NOT NULL DEFAULT now(),
    since    timestamptz NOT NULL DEFAULT now()
);
INSERT INTO uptime DEFAULT VALUES;

-- A sequence would skip numbers and commit them out of order. This row is locked last.
CREATE TABLE event_counter (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    last      bigint  NOT NULL DEFAULT 0,
    truncated bigint  NOT NULL DEFAULT 0
);
INSERT INTO event_counter DEFAULT VALUES;

CREATE TABLE events (
    seq     bigint      PRIMARY KEY,
    at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    kind    text        NOT NULL,
    details jsonb       NOT NULL
);

CREATE FUNCTION append_event(kind text, details jsonb) RETURNS void LANGUAGE sql AS $$
    WITH counter AS (UPDATE event_counter SET last = last + 1 RETURNING last)
    INSERT INTO events (seq, kind, details) SELECT last, kind, details FROM counter;
    NOTIFY ringway;
$$;

-- Sessions change in single statements, so a manager that freezes holds no lock on them.

CREATE FUNCTION beat(me text, lease interval) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE uptime SET beat_at = clock_timestamp(),
        since = CASE WHEN clock_timestamp() - beat_at > lease / 2 THEN clock_timestamp() ELSE since END;
    UPDATE managers SET expires_at = clock_timestamp() + lease WHERE incarnation = me;
    RETURN FOUND;
END $$;

CREATE FUNCTION manager_gone(gone managers, why text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF gone.is_primary THEN
        PERFORM append_event('primary_lost', jsonb_build_object('manager', gone.id, 'group', gone.grp));
    END IF;
    PERFORM append_event('manager_left', jsonb_build_object('manager', gone.id, 'group', gone.grp, 'message', why));
END $$;

-- `oust` replaces an earlier process of the same id without waiting for its lease.
CREATE FUNCTION join_managers(new_id text, me text, new_url text, new_grp text, new_protocol integer, lease interval, oust boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    earlier managers;
BEGIN
    PERFORM pg_advisory_xact_lock(8244241983542425858);
    IF NOT oust AND EXISTS (SELECT FROM managers WHERE id = new_id) THEN
        RETURN false;
    END IF;
    DELETE FROM managers WHERE id = new_id RETURNING * INTO earlier;
    INSERT INTO managers VALUES (new_id, me, new_url, new_grp, new_protocol, clock_timestamp() + lease);
    UPDATE operations SET epoch = epoch + 1 WHERE owner = new_id AND finished_at IS NULL;
    IF earlier.id IS NOT NULL THEN
        PERFORM manager_gone(earlier, 'another process took its id');
    END IF;
    PERFORM append_event('manager_joined', jsonb_build_object('manager', new_id, 'group', new_grp));
    RETURN true;
END $$;

CREATE FUNCTION leave_managers(me text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gone managers;
BEGIN
    PERFORM pg_advisory_xact_lock(8244241983542425858);
    DELETE FROM managers WHERE incarnation = me RETURNING * INTO gone;
    IF FOUND THEN
        PERFORM manager_gone(gone, 'it shut down');
    END IF;
END $$;

-- Ends expired sessions, and makes the caller primary if its group has none. Says whether it is.
CREATE FUNCTION keep_house(me text, manager_lease interval, proxy_lease interval) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    steady interval;
    expired managers[];
    gone managers;
    silent jsonb[];
    elected managers;
BEGIN
    IF pg_try_advisory_xact_lock(8244241983542425858) THEN
        SELECT beat_at - since INTO steady FROM uptime WHERE clock_timestamp() - beat_at < manager_lease / 2;
        WITH m AS (DELETE FROM managers WHERE expires_at < now() AND steady > manager_lease RETURNING managers AS one)
        SELECT array_agg(one) INTO expired FROM m;
        WITH p AS (
            UPDATE proxies SET live = false WHERE live AND last_poll_at < now() - proxy_lease AND steady > proxy_lease
            RETURNING jsonb_build_object('proxy', id, 'ring', (SELECT name FROM rings WHERE rings.id = ring_id)) AS one
        ) SELECT array_agg(one) INTO silent FROM p;
        UPDATE managers m SET is_primary = true
        WHERE incarnation = me AND NOT EXISTS (SELECT FROM managers WHERE grp = m.grp AND is_primary)
        RETURNING * INTO elected;

        FOREACH gone IN ARRAY coalesce(expired, '{}') LOOP
            PERFORM manager_gone(gone, 'its session expired');
        END LOOP;
        PERFORM append_event('proxy_expired', one) FROM unnest(silent) AS one;
        IF elected.id IS NOT NULL THEN
            PERFORM append_event('primary_elected', jsonb_build_object('manager', elected.id, 'group', elected.grp));
        END IF;
    END IF;
    RETURN EXISTS (SELECT FROM managers WHERE incarnation = me AND is_primary);
END $$;
