-- What tells this database from a copy of it: its server, its OID and its timeline.
CREATE FUNCTION lineage() RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    server text;
    timeline text;
BEGIN
    IF has_function_privilege('pg_control_system()', 'execute') THEN
        SELECT system_identifier INTO server FROM pg_control_system();
    END IF;
    IF NOT pg_is_in_recovery() THEN
        timeline := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    END IF;
    RETURN jsonb_build_object(
        'server', server, 'timeline', timeline,
        'database', (SELECT oid::bigint FROM pg_database WHERE datname = current_database())
    );
END $$;

-- A value that control keeps replacing, and the one before it. A restore or a copy shows an old one.
CREATE TABLE pulse (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    latest   jsonb,
    previous jsonb
);
INSERT INTO pulse DEFAULT VALUES;

-- Random values, written through one address and read through another to see if they are one database.
CREATE TABLE probes (
    value bigint      PRIMARY KEY,
    at    timestamptz NOT NULL DEFAULT now()
);

-- On the source of a copy: the token of the last round whose changes were dropped from the log.
CREATE TABLE source_tokens (
    first_point bigint NOT NULL,
    copy        bigint NOT NULL,
    round       bigint NOT NULL,
    PRIMARY KEY (first_point, copy)
);

-- On its target: the tokens that the source may show. `parent` is what it showed to that round.
CREATE TABLE target_tokens (
    first_point bigint NOT NULL,
    copy        bigint NOT NULL,
    round       bigint NOT NULL,
    lineage     bigint NOT NULL,
    parent      bigint,
    PRIMARY KEY (first_point, copy, round)
);

-- Ranges that have moved here, until every standby has reached `lsn` and so has their rows.
CREATE TABLE arrivals (
    first_point bigint NOT NULL,
    last_point  bigint NOT NULL,
    lsn         pg_lsn NOT NULL DEFAULT pg_current_wal_insert_lsn(),
    PRIMARY KEY (first_point, lsn)
);

-- How far the slowest standby has come, or null if this role sees none. Every role sees slots,
-- and a slot also speaks for a standby that is not connected.
CREATE FUNCTION slowest_standby() RETURNS pg_lsn LANGUAGE sql AS $$
    WITH connected AS (
        SELECT pid, coalesce(replay_lsn, write_lsn, '0/0') AS lsn FROM pg_stat_replication r
        WHERE state IN ('startup', 'catchup', 'streaming')
            AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = r.pid AND slot_type = 'logical')
    )
    SELECT least((SELECT min(lsn) FROM connected), (
        SELECT min(restart_lsn) FROM pg_replication_slots
        WHERE slot_type = 'physical' AND NOT temporary AND NOT EXISTS (SELECT FROM connected WHERE pid = active_pid)
    ));
$$;
