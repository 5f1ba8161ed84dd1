-- When each finding that the primary has now was first seen.
CREATE TABLE findings (
    key   text        PRIMARY KEY,
    since timestamptz NOT NULL
);

-- Rings that have had a proxy. A proxy that leaves takes its own row with it.
CREATE TABLE proxied_rings (
    ring_id text PRIMARY KEY REFERENCES rings (id) ON DELETE CASCADE
);

CREATE FUNCTION note_proxied_ring() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO proxied_rings VALUES (NEW.ring_id) ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER note_proxied_ring AFTER INSERT ON proxies FOR EACH ROW EXECUTE FUNCTION note_proxied_ring();
INSERT INTO proxied_rings SELECT DISTINCT ring_id FROM proxies;

-- A step of the clock either way counts as a gap in the beats, so nobody expires until a whole lease
-- after it. A step back also leaves times in the future, which would put off every expiry.
CREATE OR REPLACE FUNCTION beat(me text, lease interval) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    soon timestamptz;
BEGIN
    UPDATE uptime SET beat_at = clock_timestamp(), since = CASE
        WHEN clock_timestamp() - beat_at BETWEEN -lease / 2 AND lease / 2 THEN least(since, clock_timestamp())
        ELSE clock_timestamp()
    END;
    soon := clock_timestamp() + lease / 2;
    UPDATE managers SET expires_at = clock_timestamp() + lease
    WHERE id IN (SELECT id FROM managers WHERE expires_at > soon + lease FOR NO KEY UPDATE SKIP LOCKED);
    UPDATE proxies SET last_poll_at = clock_timestamp()
    WHERE (ring_id, id) IN (SELECT ring_id, id FROM proxies WHERE last_poll_at > soon FOR NO KEY UPDATE SKIP LOCKED);
    UPDATE sightings SET seen_at = clock_timestamp()
    WHERE (ring, url) IN (SELECT ring, url FROM sightings WHERE seen_at > soon FOR NO KEY UPDATE SKIP LOCKED);
    UPDATE operations SET progressed_at = clock_timestamp() WHERE id IN (
        SELECT id FROM operations WHERE finished_at IS NULL AND progressed_at > soon FOR NO KEY UPDATE SKIP LOCKED
    );
    UPDATE managers SET expires_at = clock_timestamp() + lease WHERE incarnation = me;
    RETURN FOUND;
END $$;
