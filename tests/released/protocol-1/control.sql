SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA ringway_control;
CREATE FUNCTION ringway_control.append_event(kind text, details jsonb) RETURNS void
    LANGUAGE sql
    AS $$
    WITH counter AS (UPDATE event_counter SET last = last + 1 RETURNING last)
    INSERT INTO events (seq, kind, details) SELECT last, kind, details FROM counter;
    NOTIFY ringway;
$$;
CREATE FUNCTION ringway_control.beat(me text, lease interval) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE uptime SET beat_at = clock_timestamp(),
        since = CASE WHEN clock_timestamp() - beat_at > lease / 2 THEN clock_timestamp() ELSE since END;
    UPDATE managers SET expires_at = clock_timestamp() + lease WHERE incarnation = me;
    RETURN FOUND;
END $$;
CREATE FUNCTION ringway_control.join_managers(new_id text, me text, new_url text, new_grp text, new_protocol integer, lease interval, oust boolean) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION ringway_control.keep_house(me text, manager_lease interval, proxy_lease interval) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION ringway_control.leave_managers(me text) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    gone managers;
BEGIN
    PERFORM pg_advisory_xact_lock(8244241983542425858);
    DELETE FROM managers WHERE incarnation = me RETURNING * INTO gone;
    IF FOUND THEN
        PERFORM manager_gone(gone, 'it shut down');
    END IF;
END $$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE ringway_control.managers (
    id text NOT NULL,
    incarnation text NOT NULL,
    url text NOT NULL,
    grp text NOT NULL,
    protocol integer NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    is_primary boolean DEFAULT false NOT NULL
);
CREATE FUNCTION ringway_control.manager_gone(gone ringway_control.managers, why text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF gone.is_primary THEN
        PERFORM append_event('primary_lost', jsonb_build_object('manager', gone.id, 'group', gone.grp));
    END IF;
    PERFORM append_event('manager_left', jsonb_build_object('manager', gone.id, 'group', gone.grp, 'message', why));
END $$;
CREATE TABLE ringway_control.claims (
    operation bigint NOT NULL,
    ticket bigint NOT NULL,
    wants jsonb NOT NULL,
    granted boolean NOT NULL
);
ALTER TABLE ringway_control.claims ALTER COLUMN ticket ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME ringway_control.claims_ticket_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE ringway_control.event_counter (
    only_row boolean DEFAULT true NOT NULL,
    last bigint DEFAULT 0 NOT NULL,
    truncated bigint DEFAULT 0 NOT NULL,
    CONSTRAINT event_counter_only_row_check CHECK (only_row)
);
CREATE TABLE ringway_control.events (
    seq bigint NOT NULL,
    at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    kind text NOT NULL,
    details jsonb NOT NULL
);
CREATE TABLE ringway_control.members (
    ring_id text NOT NULL,
    pnode text NOT NULL,
    database_id text NOT NULL,
    serial bigint DEFAULT 0 NOT NULL
);
CREATE TABLE ringway_control.moves (
    operation bigint NOT NULL,
    vnode bigint NOT NULL,
    source text NOT NULL,
    target text NOT NULL,
    phase text DEFAULT 'pending'::text NOT NULL
);
CREATE TABLE ringway_control.operations (
    id bigint NOT NULL,
    ring_id text NOT NULL,
    ring text NOT NULL,
    grp text NOT NULL,
    kind text NOT NULL,
    work json NOT NULL,
    memo json DEFAULT '{}'::json NOT NULL,
    state text DEFAULT 'running'::text NOT NULL,
    ordered text,
    detail text DEFAULT ''::text NOT NULL,
    held json,
    tuning json NOT NULL,
    progress json NOT NULL,
    owner text,
    epoch bigint DEFAULT 0 NOT NULL,
    turn bigint DEFAULT 0 NOT NULL,
    requested_by text NOT NULL,
    reason text NOT NULL,
    warnings text[] NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    progressed_at timestamp with time zone DEFAULT now() NOT NULL,
    finished_at timestamp with time zone
);
ALTER TABLE ringway_control.operations ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME ringway_control.operations_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE ringway_control.proxies (
    ring_id text NOT NULL,
    id text NOT NULL,
    url text NOT NULL,
    protocol integer NOT NULL,
    ring_version bigint NOT NULL,
    last_poll_at timestamp with time zone DEFAULT now() NOT NULL,
    live boolean DEFAULT true NOT NULL
);
CREATE TABLE ringway_control.ring_versions (
    ring_id text NOT NULL,
    version bigint NOT NULL,
    at timestamp with time zone NOT NULL,
    digest bigint NOT NULL,
    is_whole boolean NOT NULL,
    delta bytea NOT NULL,
    summary text NOT NULL,
    operation bigint,
    requested_by text NOT NULL,
    reason text NOT NULL
);
CREATE TABLE ringway_control.rings (
    name text NOT NULL,
    id text NOT NULL,
    version bigint NOT NULL,
    digest bigint NOT NULL,
    next_vnode bigint NOT NULL,
    topology json NOT NULL,
    grp text NOT NULL,
    settled boolean DEFAULT false NOT NULL,
    aliases json DEFAULT '{}'::json NOT NULL,
    halted text
);
CREATE TABLE ringway_control.ringway_control_migrations (
    version integer NOT NULL,
    name character varying(255),
    applied_on character varying(255),
    checksum character varying(255)
);
CREATE TABLE ringway_control.sightings (
    ring text NOT NULL,
    url text NOT NULL,
    ring_id text NOT NULL,
    version bigint NOT NULL,
    seen_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE ringway_control.uptime (
    only_row boolean DEFAULT true NOT NULL,
    beat_at timestamp with time zone DEFAULT now() NOT NULL,
    since timestamp with time zone DEFAULT now() NOT NULL,
    CONSTRAINT uptime_only_row_check CHECK (only_row)
);
INSERT INTO ringway_control.claims OVERRIDING SYSTEM VALUE VALUES (5, 5, '{"1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b": [{"end": "ffffffffffffffff", "start": "8000000000000000"}]}', true);
INSERT INTO ringway_control.event_counter VALUES (true, 24, 0);
INSERT INTO ringway_control.events VALUES (1, '2026-12-27 13:03:21.188442+00', 'manager_joined', '{"group": "default", "manager": "127.0.42.1:7000"}');
INSERT INTO ringway_control.events VALUES (2, '2026-12-27 13:03:21.194972+00', 'primary_elected', '{"group": "default", "manager": "127.0.42.1:7000"}');
INSERT INTO ringway_control.events VALUES (3, '2026-12-27 13:03:21.855966+00', 'ring_changed', '{"ring": "default", "message": "created with 4 vnodes on 2 pnodes", "version": 1, "operation": 1}');
INSERT INTO ringway_control.events VALUES (4, '2026-12-27 13:03:21.862983+00', 'operation_started', '{"ring": "default", "state": "running", "reason": "", "message": "waiting for a manager to take it", "operation": 1, "requested_by": "api", "operation_kind": "topology"}');
INSERT INTO ringway_control.events VALUES (5, '2026-12-27 13:03:21.870495+00', 'operation_assigned', '{"ring": "default", "epoch": 1, "manager": "127.0.42.1:7000", "primary": "127.0.42.1:7000", "operation": 1}');
INSERT INTO ringway_control.events VALUES (6, '2026-12-27 13:03:22.03005+00', 'operation_done', '{"ring": "default", "state": "done", "reason": "", "message": "the ring matches its topology", "operation": 1, "requested_by": "api", "operation_kind": "topology"}');
INSERT INTO ringway_control.events VALUES (7, '2026-12-27 13:03:22.110392+00', 'proxy_joined', '{"ring": "default", "proxy": "127.0.42.1:7200"}');
INSERT INTO ringway_control.events VALUES (8, '2026-12-27 13:03:22.192354+00', 'operation_started', '{"ring": "default", "state": "running", "reason": "", "message": "waiting for a manager to take it", "operation": 2, "requested_by": "api", "operation_kind": "set_state"}');
INSERT INTO ringway_control.events VALUES (9, '2026-12-27 13:03:22.197005+00', 'operation_assigned', '{"ring": "default", "epoch": 1, "manager": "127.0.42.1:7000", "primary": "127.0.42.1:7000", "operation": 2}');
INSERT INTO ringway_control.events VALUES (10, '2026-12-27 13:03:22.238437+00', 'ring_changed', '{"ring": "default", "message": "made 4 of 4 vnodes read_only", "version": 2, "operation": 2}');
INSERT INTO ringway_control.events VALUES (11, '2026-12-27 13:03:22.277476+00', 'operation_done', '{"ring": "default", "state": "done", "reason": "", "message": "made 4 of 4 vnodes read_only", "operation": 2, "requested_by": "api", "operation_kind": "set_state"}');
INSERT INTO ringway_control.events VALUES (12, '2026-12-27 13:03:22.322432+00', 'operation_started', '{"ring": "default", "state": "running", "reason": "", "message": "waiting for a manager to take it", "operation": 3, "requested_by": "api", "operation_kind": "export"}');
INSERT INTO ringway_control.events VALUES (13, '2026-12-27 13:03:22.326269+00', 'operation_assigned', '{"ring": "default", "epoch": 1, "manager": "127.0.42.1:7000", "primary": "127.0.42.1:7000", "operation": 3}');
INSERT INTO ringway_control.events VALUES (14, '2026-12-27 13:03:22.390655+00', 'operation_done', '{"ring": "default", "state": "done", "reason": "", "message": "exported 30 objects to ./exports/export", "operation": 3, "requested_by": "api", "operation_kind": "export"}');
INSERT INTO ringway_control.events VALUES (15, '2026-12-27 13:03:22.504398+00', 'operation_started', '{"ring": "default", "state": "running", "reason": "", "message": "waiting for a manager to take it", "operation": 4, "requested_by": "api", "operation_kind": "set_state"}');
INSERT INTO ringway_control.events VALUES (16, '2026-12-27 13:03:22.510558+00', 'operation_assigned', '{"ring": "default", "epoch": 1, "manager": "127.0.42.1:7000", "primary": "127.0.42.1:7000", "operation": 4}');
INSERT INTO ringway_control.events VALUES (17, '2026-12-27 13:03:22.537996+00', 'ring_changed', '{"ring": "default", "message": "made 4 of 4 vnodes writable", "version": 3, "operation": 4}');
INSERT INTO ringway_control.events VALUES (18, '2026-12-27 13:03:22.581506+00', 'operation_done', '{"ring": "default", "state": "done", "reason": "", "message": "made 4 of 4 vnodes writable", "operation": 4, "requested_by": "api", "operation_kind": "set_state"}');
INSERT INTO ringway_control.events VALUES (19, '2026-12-27 13:03:22.641175+00', 'ring_changed', '{"ring": "default", "message": "pnode b has weight 0, not 1", "version": 4, "operation": 5}');
INSERT INTO ringway_control.events VALUES (20, '2026-12-27 13:03:22.642373+00', 'operation_started', '{"ring": "default", "state": "running", "reason": "", "message": "waiting for a manager to take it", "operation": 5, "requested_by": "api", "operation_kind": "topology"}');
INSERT INTO ringway_control.events VALUES (21, '2026-12-27 13:03:22.656336+00', 'operation_assigned', '{"ring": "default", "epoch": 1, "manager": "127.0.42.1:7000", "primary": "127.0.42.1:7000", "operation": 5}');
INSERT INTO ringway_control.events VALUES (22, '2026-12-27 13:03:22.730405+00', 'ring_changed', '{"ring": "default", "message": "copying: 2 vnodes from b to a", "version": 5, "operation": 5}');
INSERT INTO ringway_control.events VALUES (23, '2026-12-27 13:03:22.852332+00', 'operation_paused', '{"ring": "default", "state": "paused", "reason": "", "message": "paused at copying: 2 vnodes from b to a", "operation": 5, "requested_by": "api", "operation_kind": "topology"}');
INSERT INTO ringway_control.events VALUES (24, '2026-12-27 13:03:24.529934+00', 'proxy_evicted', '{"ring": "default", "proxy": "127.0.42.1:7200"}');
INSERT INTO ringway_control.managers VALUES ('127.0.42.1:7000', '6ea1e4e3-9e9c-4027-abe3-45a969f353ae', 'http://127.0.42.1:7000', 'default', 1, '2026-12-27 13:03:27.237528+00', true);
INSERT INTO ringway_control.members VALUES ('1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 'b', '43d4ea11-a902-4ad0-a148-a08fb6be233e', 6);
INSERT INTO ringway_control.members VALUES ('1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 'a', 'c831279e-3327-4da3-9f88-dcfdf49c41c5', 6);
INSERT INTO ringway_control.moves VALUES (5, 3, 'b', 'a', 'copying');
INSERT INTO ringway_control.moves VALUES (5, 2, 'b', 'a', 'copying');
INSERT INTO ringway_control.operations OVERRIDING SYSTEM VALUE VALUES (4, '1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 'default', 'default', 'set_state', '{"kind":"set_state","ranges":[{"start":"0000000000000000","end":"ffffffffffffffff"}],"mode":"writable"}', '{"stage":"begun","version":3,"keeps_claim":true,"wave":null,"awaits_copy":false,"mismatches":0,"cursor":null,"parts":[],"parts_loaded":0,"ranges":[]}', 'done', NULL, 'made 4 of 4 vnodes writable', NULL, '{"max_rows_per_second":null,"max_parallel_moves":null,"pause_at":null}', '{"moves_total":0,"moves_done":0,"rows_copied":0,"rows_per_second":0,"fraction":1.0,"eta_seconds":0,"phase":null}', '127.0.42.1:7000', 2, 2, 'api', '', '{}', '2026-12-27 13:03:22.498225+00', '2026-12-27 13:03:22.498225+00', '2026-12-27 13:03:22.561332+00');
INSERT INTO ringway_control.operations OVERRIDING SYSTEM VALUE VALUES (1, '1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 'default', 'default', 'topology', '{"kind":"topology","version":1,"resize":null}', '{"stage":"closing","version":0,"keeps_claim":false,"wave":null,"awaits_copy":false,"mismatches":0,"cursor":null,"parts":[],"parts_loaded":0,"ranges":[]}', 'done', NULL, 'the ring matches its topology', NULL, '{"max_rows_per_second":0,"max_parallel_moves":null,"pause_at":null}', '{"moves_total":0,"moves_done":0,"rows_copied":0,"rows_per_second":0,"fraction":1.0,"eta_seconds":0,"phase":null}', '127.0.42.1:7000', 2, 4, 'api', '', '{"pnode a: fsync is off, so a power cut can lose acknowledged writes","pnode b: fsync is off, so a power cut can lose acknowledged writes"}', '2026-12-27 13:03:21.839268+00', '2026-12-27 13:03:21.839268+00', '2026-12-27 13:03:22.013122+00');
INSERT INTO ringway_control.operations OVERRIDING SYSTEM VALUE VALUES (3, '1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 'default', 'default', 'export', '{"kind":"export","name":"export","ranges":[{"start":"0000000000000000","end":"ffffffffffffffff"}]}', '{"stage":"begun","version":2,"keeps_claim":true,"wave":null,"awaits_copy":false,"mismatches":0,"cursor":null,"parts":[{"file":"part-000001-1.jsonl","rows":30,"bytes":4675,"sha256":"9c1d7aff3aeed40999b9b2f15c6b037f100a0872698e146f5faa2204e75ffa0c"}],"parts_loaded":0,"ranges":[]}', 'done', NULL, 'exported 30 objects to ./exports/export', NULL, '{"max_rows_per_second":null,"max_parallel_moves":null,"pause_at":null}', '{"moves_total":0,"moves_done":0,"rows_copied":30,"rows_per_second":0,"fraction":1.0,"eta_seconds":0,"phase":null}', '127.0.42.1:7000', 2, 3, 'api', '', '{}', '2026-12-27 13:03:22.316853+00', '2026-12-27 13:03:22.316853+00', '2026-12-27 13:03:22.383016+00');
INSERT INTO ringway_control.operations OVERRIDING SYSTEM VALUE VALUES (5, '1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 'default', 'default', 'topology', '{"kind":"topology","version":4,"resize":null}', '{"stage":"closing","version":0,"keeps_claim":false,"wave":{"phase":"copying","version":5,"copy":5,"legs":[{"range":{"start":"8000000000000000","end":"ffffffffffffffff"},"from":"b","to":"a","mode":"writable","vnodes":2}],"lingered":"copying","fault":null,"frozen_at":null},"awaits_copy":false,"mismatches":0,"cursor":null,"parts":[],"parts_loaded":0,"ranges":[]}', 'paused', NULL, 'paused at copying: 2 vnodes from b to a', NULL, '{"max_rows_per_second":null,"max_parallel_moves":null,"pause_at":"copying"}', '{"moves_total":2,"moves_done":0,"rows_copied":15,"rows_per_second":0,"fraction":1.0,"eta_seconds":null,"phase":"copying"}', '127.0.42.1:7000', 2, 5, 'api', '', '{"pnode a: fsync is off, so a power cut can lose acknowledged writes","pnode b: fsync is off, so a power cut can lose acknowledged writes"}', '2026-12-27 13:03:22.622114+00', '2026-12-27 13:03:22.622114+00', NULL);
INSERT INTO ringway_control.operations OVERRIDING SYSTEM VALUE VALUES (2, '1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 'default', 'default', 'set_state', '{"kind":"set_state","ranges":[{"start":"0000000000000000","end":"ffffffffffffffff"}],"mode":"read_only"}', '{"stage":"begun","version":2,"keeps_claim":true,"wave":null,"awaits_copy":false,"mismatches":0,"cursor":null,"parts":[],"parts_loaded":0,"ranges":[]}', 'done', NULL, 'made 4 of 4 vnodes read_only', NULL, '{"max_rows_per_second":null,"max_parallel_moves":null,"pause_at":null}', '{"moves_total":0,"moves_done":0,"rows_copied":0,"rows_per_second":0,"fraction":1.0,"eta_seconds":0,"phase":null}', '127.0.42.1:7000', 2, 2, 'api', '', '{}', '2026-12-27 13:03:22.178601+00', '2026-12-27 13:03:22.178601+00', '2026-12-27 13:03:22.272053+00');
INSERT INTO ringway_control.ring_versions VALUES ('1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 1, '2026-12-27 13:03:21.838915+00', -4391409008375312965, true, '\x525752010000017f00000004000000007b2262617365223a6e756c6c2c2276657273696f6e223a312c22757064617465645f6174223a22323032362d31322d32375431333a30333a32312e3833383931353437345a222c22646967657374223a31343035353333353036353333343233383635312c22686561646572223a7b226e616d65223a2264656661756c74222c226964223a2231643161623866352d646666302d343031662d386231312d636232306535653165303662222c226261636b656e64223a2273746f7265222c2268617368223a2278786833222c226b6579223a6e756c6c2c226275636b65745f6b6579223a6e756c6c2c22706e6f646573223a5b7b22736c6f74223a302c226e616d65223a2261222c2275726c73223a5b22687474703a2f2f3132372e302e34322e313a37313030225d2c22776569676874223a312e307d2c7b22736c6f74223a312c226e616d65223a2262222c2275726c73223a5b22687474703a2f2f3132372e302e34322e313a37313031225d2c22776569676874223a312e307d5d7d7d000000000000000000000000000000004000000000000000000000010000000080000000000000000000000200010000c00000000000000000000003000100008ce52e298db3b055', 'created with 4 vnodes on 2 pnodes', 1, 'api', '');
INSERT INTO ringway_control.ring_versions VALUES ('1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 2, '2026-12-27 13:03:22.2309+00', 4361103678372616882, false, '\x525752010000006a00000004000000007b2262617365223a312c2276657273696f6e223a322c22757064617465645f6174223a22323032362d31322d32375431333a30333a32322e323330395a222c22646967657374223a343336313130333637383337323631363838322c22686561646572223a6e756c6c7d000000000000000000000000000001004000000000000000000000010000010080000000000000000000000200010100c00000000000000000000003000101003ed4d3f1e8fd1026', 'made 4 of 4 vnodes read_only', 2, 'api', '');
INSERT INTO ringway_control.ring_versions VALUES ('1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 3, '2026-12-27 13:03:22.533433+00', -4391409008375312965, false, '\x525752010000006d00000004000000007b2262617365223a322c2276657273696f6e223a332c22757064617465645f6174223a22323032362d31322d32375431333a30333a32322e3533333433335a222c22646967657374223a31343035353333353036353333343233383635312c22686561646572223a6e756c6c7d000000000000000000000000000000004000000000000000000000010000000080000000000000000000000200010000c00000000000000000000003000100007fb041652c159a18', 'made 4 of 4 vnodes writable', 4, 'api', '');
INSERT INTO ringway_control.ring_versions VALUES ('1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 4, '2026-12-27 13:03:22.625078+00', -4391409008375312965, false, '\x525752010000017900000000000000007b2262617365223a332c2276657273696f6e223a342c22757064617465645f6174223a22323032362d31322d32375431333a30333a32322e3632353037385a222c22646967657374223a31343035353333353036353333343233383635312c22686561646572223a7b226e616d65223a2264656661756c74222c226964223a2231643161623866352d646666302d343031662d386231312d636232306535653165303662222c226261636b656e64223a2273746f7265222c2268617368223a2278786833222c226b6579223a6e756c6c2c226275636b65745f6b6579223a6e756c6c2c22706e6f646573223a5b7b22736c6f74223a302c226e616d65223a2261222c2275726c73223a5b22687474703a2f2f3132372e302e34322e313a37313030225d2c22776569676874223a312e307d2c7b22736c6f74223a312c226e616d65223a2262222c2275726c73223a5b22687474703a2f2f3132372e302e34322e313a37313031225d2c22776569676874223a302e307d5d7d7d60408bcce5319259', 'pnode b has weight 0, not 1', 5, 'api', '');
INSERT INTO ringway_control.ring_versions VALUES ('1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 5, '2026-12-27 13:03:22.726925+00', -4391409008375312965, false, '\x525752010000006d00000000000000007b2262617365223a342c2276657273696f6e223a352c22757064617465645f6174223a22323032362d31322d32375431333a30333a32322e3732363932355a222c22646967657374223a31343035353333353036353333343233383635312c22686561646572223a6e756c6c7d0354b0d2207ed40d', 'copying: 2 vnodes from b to a', 5, 'api', '');
INSERT INTO ringway_control.rings VALUES ('default', '1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b', 5, -4391409008375312965, 4, '{"vnodes":4,"pnodes":[{"name":"a","url":"http://127.0.42.1:7100","weight":1.0},{"name":"b","url":"http://127.0.42.1:7101","weight":0.0}],"backend":"store","keep_replaced":true,"purge_after":"1h"}', 'default', false, '{}', NULL);
INSERT INTO ringway_control.ringway_control_migrations VALUES (1, 'rings', '2026-12-27T13:03:21.096620583Z', '11585244070899043420');
INSERT INTO ringway_control.uptime VALUES (true, '2026-12-27 13:03:24.237415+00', '2026-12-27 13:03:21.096902+00');
SELECT pg_catalog.setval('ringway_control.claims_ticket_seq', 5, true);
SELECT pg_catalog.setval('ringway_control.operations_id_seq', 5, true);
ALTER TABLE ONLY ringway_control.claims
    ADD CONSTRAINT claims_pkey PRIMARY KEY (operation);
ALTER TABLE ONLY ringway_control.event_counter
    ADD CONSTRAINT event_counter_pkey PRIMARY KEY (only_row);
ALTER TABLE ONLY ringway_control.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY ringway_control.managers
    ADD CONSTRAINT managers_pkey PRIMARY KEY (id);
ALTER TABLE ONLY ringway_control.members
    ADD CONSTRAINT members_database_id_key UNIQUE (database_id);
ALTER TABLE ONLY ringway_control.members
    ADD CONSTRAINT members_pkey PRIMARY KEY (ring_id, pnode);
ALTER TABLE ONLY ringway_control.moves
    ADD CONSTRAINT moves_pkey PRIMARY KEY (operation, vnode);
ALTER TABLE ONLY ringway_control.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY ringway_control.proxies
    ADD CONSTRAINT proxies_pkey PRIMARY KEY (ring_id, id);
ALTER TABLE ONLY ringway_control.ring_versions
    ADD CONSTRAINT ring_versions_pkey PRIMARY KEY (ring_id, version);
ALTER TABLE ONLY ringway_control.rings
    ADD CONSTRAINT rings_id_key UNIQUE (id);
ALTER TABLE ONLY ringway_control.rings
    ADD CONSTRAINT rings_pkey PRIMARY KEY (name);
ALTER TABLE ONLY ringway_control.ringway_control_migrations
    ADD CONSTRAINT ringway_control_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY ringway_control.sightings
    ADD CONSTRAINT sightings_pkey PRIMARY KEY (ring, url);
ALTER TABLE ONLY ringway_control.uptime
    ADD CONSTRAINT uptime_pkey PRIMARY KEY (only_row);
CREATE UNIQUE INDEX managers_one_primary ON ringway_control.managers USING btree (grp) WHERE is_primary;
CREATE INDEX operations_unfinished ON ringway_control.operations USING btree (id) WHERE (finished_at IS NULL);
CREATE INDEX ring_versions_whole ON ringway_control.ring_versions USING btree (ring_id, version) WHERE is_whole;
ALTER TABLE ONLY ringway_control.claims
    ADD CONSTRAINT claims_operation_fkey FOREIGN KEY (operation) REFERENCES ringway_control.operations(id) ON DELETE CASCADE;
ALTER TABLE ONLY ringway_control.members
    ADD CONSTRAINT members_ring_id_fkey FOREIGN KEY (ring_id) REFERENCES ringway_control.rings(id) ON DELETE CASCADE;
ALTER TABLE ONLY ringway_control.moves
    ADD CONSTRAINT moves_operation_fkey FOREIGN KEY (operation) REFERENCES ringway_control.operations(id) ON DELETE CASCADE;
ALTER TABLE ONLY ringway_control.proxies
    ADD CONSTRAINT proxies_ring_id_fkey FOREIGN KEY (ring_id) REFERENCES ringway_control.rings(id) ON DELETE CASCADE;
ALTER TABLE ONLY ringway_control.ring_versions
    ADD CONSTRAINT ring_versions_ring_id_fkey FOREIGN KEY (ring_id) REFERENCES ringway_control.rings(id) ON DELETE CASCADE;
