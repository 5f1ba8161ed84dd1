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
CREATE SCHEMA ringway_shard;
CREATE FUNCTION ringway_shard.enter_fence(expected bigint, logged bigint[]) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION ringway_shard.list_buckets(of_account text, marker text, bounds bigint[], room integer) RETURNS TABLE(item text)
    LANGUAGE plpgsql STABLE
    AS $$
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
CREATE FUNCTION ringway_shard.list_objects(of_account text, of_bucket text, prefix text, delimiter text, marker text, beyond text, bounds bigint[], room integer, doc_room integer) RETURNS TABLE(item text, item_etag text, item_size integer, item_modified timestamp with time zone, item_doc bytea)
    LANGUAGE plpgsql STABLE
    AS $$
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
CREATE FUNCTION ringway_shard.put_objects(expected bigint, logged bigint[], points bigint[], times timestamp with time zone[], accounts text[], buckets text[], names text[], etags text[], docs bytea[]) RETURNS text[]
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION ringway_shard.write_objects(expected bigint, logged bigint[], points bigint[], times timestamp with time zone[], accounts text[], buckets text[], names text[], etags text[], docs bytea[], if_matches text[], if_none_matches text[], keep_replaced boolean) RETURNS text
    LANGUAGE plpgsql
    AS $$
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
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE ringway_shard.changes (
    point bigint NOT NULL,
    id bigint NOT NULL
);
ALTER TABLE ringway_shard.changes ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME ringway_shard.changes_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE ringway_shard.fences (
    first_point bigint NOT NULL,
    last_point bigint NOT NULL,
    hold text NOT NULL,
    mode text NOT NULL,
    version bigint NOT NULL,
    copy bigint,
    brake_ms integer NOT NULL,
    until timestamp with time zone
);
CREATE TABLE ringway_shard.identity (
    only_row boolean DEFAULT true NOT NULL,
    database_id text DEFAULT gen_random_uuid() NOT NULL,
    member jsonb,
    serial bigint DEFAULT 0 NOT NULL,
    quarantined boolean DEFAULT false NOT NULL,
    witnessed bigint DEFAULT 0 NOT NULL,
    stamp bigint DEFAULT ((random() * ('9000000000000000000'::numeric)::double precision))::bigint NOT NULL,
    CONSTRAINT identity_only_row_check CHECK (only_row)
);
CREATE TABLE ringway_shard.objects (
    point bigint NOT NULL,
    modified timestamp with time zone NOT NULL,
    account text NOT NULL COLLATE pg_catalog."C",
    bucket text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    etag text NOT NULL COLLATE pg_catalog."C",
    doc bytea NOT NULL
)
WITH (fillfactor='90');
CREATE TABLE ringway_shard.replaced (
    id bigint NOT NULL,
    at timestamp with time zone DEFAULT now() NOT NULL,
    account text NOT NULL,
    bucket text NOT NULL,
    name text NOT NULL,
    etag text NOT NULL,
    doc bytea NOT NULL,
    replaced_by bytea
);
ALTER TABLE ringway_shard.replaced ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME ringway_shard.replaced_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE ringway_shard.ringway_shard_migrations (
    version integer NOT NULL,
    name character varying(255),
    applied_on character varying(255),
    checksum character varying(255)
);
CREATE TABLE ringway_shard.transfers (
    first_point bigint NOT NULL,
    copy bigint NOT NULL,
    stage text NOT NULL,
    next_point bigint NOT NULL
);
INSERT INTO ringway_shard.fences VALUES (-9223372036854775808, -1, 'owned', 'writable', 3, NULL, 0, NULL);
INSERT INTO ringway_shard.fences VALUES (0, 9223372036854775807, 'receiving', 'writable', 5, 5, 0, NULL);
INSERT INTO ringway_shard.identity VALUES (true, 'c831279e-3327-4da3-9f88-dcfdf49c41c5', '{"left": false, "ring": "default", "pnode": "a", "ring_id": "1d1ab8f5-dff0-401f-8b11-cb20e5e1e06b", "version": 4, "recovering": false, "keep_replaced": true}', 6, false, 5, 8964271852389534298);
INSERT INTO ringway_shard.objects VALUES (-8778530500657780100, '2026-12-27 13:03:22.15761+00', 'bulk', 'b', 'dir1/11', '1d6d8c6e8aeeb7c4fc711077927105a7', '\x7b226e223a31317d');
INSERT INTO ringway_shard.objects VALUES (-2936059604958232096, '2026-12-27 13:03:22.15761+00', 'bulk', 'b', 'dir3/3', '805ae11def3f150445eac4cf3f373a23', '\x7b226e223a337d');
INSERT INTO ringway_shard.objects VALUES (-7316634966761634291, '2026-12-27 13:03:22.15761+00', 'bulk', 'b', 'dir7/17', 'e5f84d60ce39d649223c95a775c91466', '\x7b226e223a31377d');
INSERT INTO ringway_shard.objects VALUES (272520411059307891, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir5/15', '570ded6242f7a18404edf06ae58b0cea', '\x7b226e223a31357d');
INSERT INTO ringway_shard.objects VALUES (643162668271007704, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir6/16', '5406cfe8a3a37c0c8f3d8de4774640c9', '\x7b226e223a31367d');
INSERT INTO ringway_shard.objects VALUES (723550025636259626, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir4/14', '64ea4a12c6acbd31dad213a6d315cde1', '\x7b226e223a31347d');
INSERT INTO ringway_shard.objects VALUES (807462168336250477, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir9/19', '100a6571af7c5d31b8113656cc964675', '\x7b226e223a31397d');
INSERT INTO ringway_shard.objects VALUES (1820001089787601910, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir8/28', '9f96b3534731b423705a3ba46d099ff6', '\x7b226e223a32387d');
INSERT INTO ringway_shard.objects VALUES (1864899808488358417, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir8/18', 'e6e8ed165cecc8ea4127b9fadd2840a1', '\x7b226e223a31387d');
INSERT INTO ringway_shard.objects VALUES (2168948120263876375, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir3/23', '0df80b54d9a59b31e07f6807d719cca4', '\x7b226e223a32337d');
INSERT INTO ringway_shard.objects VALUES (2597950914488601655, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir6/26', '38d6ae189fc7f922df53b85f9f69f5b9', '\x7b226e223a32367d');
INSERT INTO ringway_shard.objects VALUES (2835986262171246753, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir5/5', 'c1546e7781503b58f862923d0162853f', '\x7b226e223a357d');
INSERT INTO ringway_shard.objects VALUES (3115184245947210913, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir9/29', '96d8e5a685091f705d7c4c63d5fb581a', '\x7b226e223a32397d');
INSERT INTO ringway_shard.objects VALUES (3516246366476805938, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir7/27', '4ef9835e5a04430b2026b501a6ff5540', '\x7b226e223a32377d');
INSERT INTO ringway_shard.objects VALUES (4779787519305038511, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir9/9', '387118fd827d2f5d07f120edacceced5', '\x7b226e223a397d');
INSERT INTO ringway_shard.objects VALUES (6259086503238800458, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir2/2', '2fa2464ae2634c1a15c38bdf732cd1ab', '\x7b226e223a327d');
INSERT INTO ringway_shard.objects VALUES (7374883132745833015, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir4/24', 'ef9de82bf91a66dabcd4c9b5518edf93', '\x7b226e223a32347d');
INSERT INTO ringway_shard.objects VALUES (7567016290413276077, '2026-12-27 13:03:22.157449+00', 'bulk', 'b', 'dir1/21', '09387e6b7ec5f6d55eaa88dd710cc363', '\x7b226e223a32317d');
INSERT INTO ringway_shard.objects VALUES (-2114191166427975959, '2026-12-27 13:03:22.87706+00', 'bulk', 'b', 'dir0/0', '30dd0fbcb52d66a1738045cfd95f43f3', '\x205b312c0a325d');
INSERT INTO ringway_shard.objects VALUES (-8788616411026752208, '2026-12-27 13:03:22.907935+00', 'bulk', 'b', 'dir4/4', '47b64b316024eb181ca5d7767ae7115a', '\x205b312c0a325d');
INSERT INTO ringway_shard.objects VALUES (-6822000296047400943, '2026-12-27 13:03:22.916961+00', 'bulk', 'b', 'dir6/6', '32f42f8514e45b823dda500d39ec39bd', '\x205b312c0a325d');
INSERT INTO ringway_shard.objects VALUES (-8016028819773719964, '2026-12-27 13:03:22.927914+00', 'bulk', 'b', 'dir8/8', 'b07abd505332c3487857fd5f24e56f39', '\x205b312c0a325d');
INSERT INTO ringway_shard.objects VALUES (-630124770543460333, '2026-12-27 13:03:22.931142+00', 'bulk', 'b', 'dir0/10', '60142eb8331a1133e7885e2a9da7b837', '\x205b312c0a325d');
INSERT INTO ringway_shard.objects VALUES (-419887967214942008, '2026-12-27 13:03:22.933992+00', 'bulk', 'b', 'dir2/12', '6aba6c8863661b9c171b542c4391e983', '\x205b312c0a325d');
INSERT INTO ringway_shard.objects VALUES (-5757190960869048159, '2026-12-27 13:03:22.953475+00', 'bulk', 'b', 'dir0/20', 'f86f3021ed03987963a5a1c545e64e78', '\x205b312c0a325d');
INSERT INTO ringway_shard.objects VALUES (-3479509342813486995, '2026-12-27 13:03:22.958131+00', 'bulk', 'b', 'dir2/22', '3be24e880d26dcefd67fbb940790ab85', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (1, '2026-12-27 13:03:22.877817+00', 'bulk', 'b', 'dir0/0', '2ef024cadffb5ea8e7d654eb72c22d82', '\x7b226e223a307d', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (2, '2026-12-27 13:03:22.909196+00', 'bulk', 'b', 'dir4/4', '90c0bdf41f1d5109de635db5a96ea872', '\x7b226e223a347d', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (3, '2026-12-27 13:03:22.918069+00', 'bulk', 'b', 'dir6/6', 'bbe7b800b6c0cc8f6eef80124c3a9d51', '\x7b226e223a367d', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (4, '2026-12-27 13:03:22.928214+00', 'bulk', 'b', 'dir8/8', '0324c50d96d4615104e416b288e118cd', '\x7b226e223a387d', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (5, '2026-12-27 13:03:22.931378+00', 'bulk', 'b', 'dir0/10', 'ece2862e99ff85a0a825ef7fb5b30a08', '\x7b226e223a31307d', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (6, '2026-12-27 13:03:22.934187+00', 'bulk', 'b', 'dir2/12', 'c937865710e93b16e273cbc9d7aa4874', '\x7b226e223a31327d', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (7, '2026-12-27 13:03:22.954178+00', 'bulk', 'b', 'dir0/20', '726311c9e0217beaaf39341ab3784c38', '\x7b226e223a32307d', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (8, '2026-12-27 13:03:22.95841+00', 'bulk', 'b', 'dir2/22', 'daf898d3634d5ada155dcb71429ed0a8', '\x7b226e223a32327d', '\x205b312c0a325d');
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (9, '2026-12-27 13:03:22.974589+00', 'bulk', 'b', 'dir1/1', 'fc8b30e3644705e6ecc5d50e27f1fa66', '\x7b226e223a317d', NULL);
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (10, '2026-12-27 13:03:22.981398+00', 'bulk', 'b', 'dir7/7', 'baab0a7960f52fc1417177762bc1520d', '\x7b226e223a377d', NULL);
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (11, '2026-12-27 13:03:22.984475+00', 'bulk', 'b', 'dir3/13', 'c32b51c6d71411e8ac1eafce6029f2d5', '\x7b226e223a31337d', NULL);
INSERT INTO ringway_shard.replaced OVERRIDING SYSTEM VALUE VALUES (12, '2026-12-27 13:03:22.992203+00', 'bulk', 'b', 'dir5/25', '059caebaff01db7b3a715437cb895369', '\x7b226e223a32357d', NULL);
INSERT INTO ringway_shard.ringway_shard_migrations VALUES (1, 'objects', '2026-12-27T13:03:21.389034658Z', '3897545909022472396');
INSERT INTO ringway_shard.transfers VALUES (0, 5, 'catch_up', 0);
INSERT INTO ringway_shard.transfers VALUES (4611686018427387904, 5, 'catch_up', 4611686018427387904);
SELECT pg_catalog.setval('ringway_shard.changes_id_seq', 1, false);
SELECT pg_catalog.setval('ringway_shard.replaced_id_seq', 12, true);
ALTER TABLE ONLY ringway_shard.changes
    ADD CONSTRAINT changes_pkey PRIMARY KEY (point, id);
ALTER TABLE ONLY ringway_shard.fences
    ADD CONSTRAINT fences_pkey PRIMARY KEY (first_point);
ALTER TABLE ONLY ringway_shard.identity
    ADD CONSTRAINT identity_pkey PRIMARY KEY (only_row);
ALTER TABLE ONLY ringway_shard.objects
    ADD CONSTRAINT objects_pkey PRIMARY KEY (account, bucket, name);
ALTER TABLE ONLY ringway_shard.replaced
    ADD CONSTRAINT replaced_pkey PRIMARY KEY (id);
ALTER TABLE ONLY ringway_shard.ringway_shard_migrations
    ADD CONSTRAINT ringway_shard_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY ringway_shard.transfers
    ADD CONSTRAINT transfers_pkey PRIMARY KEY (first_point, copy);
CREATE INDEX objects_by_point ON ringway_shard.objects USING btree (point);
