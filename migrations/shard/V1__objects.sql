-- One row: who this database is. `stamp` takes a new random value with each change to this row or
-- to `fences`, so one comparison tells a process whether its copy of both is current.
CREATE TABLE identity (
    only_row    boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    database_id text    NOT NULL DEFAULT gen_random_uuid(),
    member      jsonb,
    serial      bigint  NOT NULL DEFAULT 0,
    quarantined boolean NOT NULL DEFAULT false,
    witnessed   bigint  NOT NULL DEFAULT 0,
    stamp       bigint  NOT NULL DEFAULT (random() * 9e18)::bigint
);
INSERT INTO identity DEFAULT VALUES;

-- Points are stored with their top bit flipped, so that bigint order is point order.
CREATE TABLE fences (
    first_point bigint  PRIMARY KEY,
    last_point  bigint  NOT NULL,
    hold        text    NOT NULL,
    mode        text    NOT NULL,
    version     bigint  NOT NULL,
    copy        bigint,
    brake_ms    integer NOT NULL,
    until       timestamptz
);
INSERT INTO fences VALUES (-9223372036854775808, 9223372036854775807, 'absent', 'writable', 0, NULL, 0, NULL);

-- The spare room in each page lets an overwrite skip both indexes.
CREATE TABLE objects (
    point    bigint           NOT NULL,
    modified timestamptz      NOT NULL,
    account  text COLLATE "C" NOT NULL,
    bucket   text COLLATE "C" NOT NULL,
    name     text COLLATE "C" NOT NULL,
    etag     text COLLATE "C" NOT NULL,
    doc      bytea            NOT NULL,
    PRIMARY KEY (account, bucket, name)
) WITH (fillfactor = 90);
CREATE INDEX objects_by_point ON objects (point);

-- Points written while their range is being copied. The target removes entries by id, never
-- "up to" an id, because ids commit out of order.
CREATE TABLE changes (
    point bigint NOT NULL,
    id    bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (point, id)
);

-- How far each incoming copy has come. Its row lock makes the steps of a copy take turns.
CREATE TABLE transfers (
    first_point bigint NOT NULL,
    copy        bigint NOT NULL,
    stage       text   NOT NULL,
    next_point  bigint NOT NULL,
    PRIMARY KEY (first_point, copy)
);

CREATE TABLE replaced (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at          timestamptz NOT NULL DEFAULT now(),
    account     text  NOT NULL,
    bucket      text  NOT NULL,
    name        text  NOT NULL,
    etag        text  NOT NULL,
    doc         bytea NOT NULL,
    replaced_by bytea
);

-- Takes the fence's lock, and only then reads the stamp. As two statements under READ COMMITTED,
-- the read sees any change that the lock waited for.
CREATE FUNCTION enter_fence(expected bigint, logged bigint[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(8244241983542425857);
    PERFORM FROM identity WHERE stamp = expected;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF cardinality(logged) > 0 THEN
        INSERT INTO changes (point) SELECT unnest(logged);
    END IF;
    RETURN true;
END $$;

-- Unconditional puts of distinct keys. Gives the ETags of the new rows, or null for a stale stamp.
CREATE FUNCTION put_objects(
    expected bigint, logged bigint[], points bigint[], times timestamptz[],
    accounts text[], buckets text[], names text[], etags text[], docs bytea[]
) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    created text[];
BEGIN
    IF NOT enter_fence(expected, logged) THEN
        RETURN NULL;
    END IF;
    WITH written AS (
        INSERT INTO objects (point, modified, account, bucket, name, etag, doc)
        SELECT * FROM unnest(points, times, accounts, buckets, names, etags, docs)
        ON CONFLICT (account, bucket, name)
        DO UPDATE SET modified = excluded.modified, etag = excluded.etag, doc = excluded.doc
        RETURNING etag, xmax = 0 AS is_new
    )
    SELECT array_agg(etag) INTO created FROM written WHERE is_new;
    RETURN coalesce(created, '{}');
END $$;

-- Any writes, one by one. A null document deletes. Gives a letter for each (Created, Replaced,
-- Deleted, Missing, condition Failed), or null for a stale stamp.
CREATE FUNCTION write_objects(
    expected bigint, logged bigint[], points bigint[], times timestamptz[],
    accounts text[], buckets text[], names text[], etags text[], docs bytea[],
    if_matches text[], if_none_matches text[], keep_replaced boolean
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    outcomes text := '';
    w record;
    old_tag text;
BEGIN
    IF NOT enter_fence(expected, logged) THEN
        RETURN NULL;
    END IF;
    FOR w IN
        SELECT * FROM unnest(points, times, accounts, buckets, names, etags, docs, if_matches, if_none_matches)
            AS u (point, modified, account, bucket, name, etag, doc, if_match, if_none_match)
    LOOP
        LOOP
            SELECT '"' || o.etag || '"' INTO old_tag FROM objects o
            WHERE (o.account, o.bucket, o.name) = (w.account, w.bucket, w.name) FOR UPDATE;
            IF NOT FOUND THEN
                IF w.doc IS NULL OR w.if_match IS NOT NULL THEN
                    outcomes := outcomes || CASE WHEN w.doc IS NULL THEN 'M' ELSE 'F' END;
                    EXIT;
                END IF;
                INSERT INTO objects (point, modified, account, bucket, name, etag, doc)
                VALUES (w.point, w.modified, w.account, w.bucket, w.name, w.etag, w.doc) ON CONFLICT DO NOTHING;
                -- Someone else made it first, so judge the conditions again.
                CONTINUE WHEN NOT FOUND;
                outcomes := outcomes || 'C';
            ELSIF (w.if_match <> '*' AND strpos(w.if_match, old_tag) = 0)
                OR w.if_none_match = '*' OR strpos(w.if_none_match, old_tag) > 0 THEN
                outcomes := outcomes || 'F';
            ELSE
                IF keep_replaced THEN
                    INSERT INTO replaced (account, bucket, name, etag, doc, replaced_by)
                    SELECT o.account, o.bucket, o.name, o.etag, o.doc, w.doc FROM objects o
                    WHERE (o.account, o.bucket, o.name) = (w.account, w.bucket, w.name)
                        AND o.doc IS DISTINCT FROM w.doc;
                END IF;
                IF w.doc IS NULL THEN
                    DELETE FROM objects o WHERE (o.account, o.bucket, o.name) = (w.account, w.bucket, w.name);
                    outcomes := outcomes || 'D';
                ELSE
                    UPDATE objects o SET modified = w.modified, etag = w.etag, doc = w.doc
                    WHERE (o.account, o.bucket, o.name) = (w.account, w.bucket, w.name);
                    outcomes := outcomes || 'R';
                END IF;
            END IF;
            EXIT;
        END LOOP;
    END LOOP;
    RETURN outcomes;
END $$;

-- The listing functions are STABLE, so all their statements share the caller's snapshot.
-- `bounds` holds each wanted range's first point, and the point after its last.
-- `beyond` sorts after any name, so adding it to a prefix skips everything under that prefix.
CREATE FUNCTION list_objects(
    of_account text, of_bucket text, prefix text, delimiter text, marker text,
    beyond text, bounds bigint[], room integer, doc_room integer
) RETURNS TABLE (item text, item_etag text, item_size integer, item_modified timestamptz, item_doc bytea)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    after text := marker;
    skip integer := length(prefix);
    cut integer := 0;
    o record;
BEGIN
    <<scan>>
    LOOP
        FOR o IN
            SELECT name, etag, octet_length(doc) AS size, modified, CASE WHEN doc_room IS NOT NULL THEN doc END AS doc
            FROM objects
            WHERE account = of_account AND bucket = of_bucket
                AND name > after AND name >= prefix AND name < prefix || beyond
                AND width_bucket(point, bounds) % 2 = 1
            ORDER BY name
        LOOP
            IF delimiter <> '' THEN
                cut := strpos(substr(o.name, skip + 1), delimiter);
            END IF;
            IF cut = 0 THEN
                item := o.name; item_etag := o.etag; item_size := o.size; item_modified := o.modified; item_doc := o.doc;
                doc_room := doc_room - o.size;
            ELSE
                item := left(o.name, skip + cut - 1) || delimiter;
                item_etag := NULL; item_doc := NULL;
                after := item || beyond;
                CONTINUE scan WHEN item COLLATE "C" <= marker;
            END IF;
            RETURN NEXT;
            room := room - 1;
            EXIT scan WHEN room <= 0 OR doc_room <= 0;
            CONTINUE scan WHEN cut > 0;
        END LOOP;
        EXIT;
    END LOOP;
END $$;

CREATE FUNCTION list_buckets(of_account text, marker text, bounds bigint[], room integer)
RETURNS TABLE (item text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    item := marker;
    FOR n IN 1..room LOOP
        SELECT bucket INTO item FROM objects
        WHERE account = of_account AND bucket > item AND width_bucket(point, bounds) % 2 = 1
        ORDER BY bucket, name LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
    END LOOP;
END $$;
