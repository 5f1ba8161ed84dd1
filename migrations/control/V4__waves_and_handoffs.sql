-- The vnodes of each wave that is done. Rows of `moves` stay as they were planned.
CREATE TABLE waves (
    operation   bigint   NOT NULL REFERENCES operations ON DELETE CASCADE,
    first_vnode bigint   NOT NULL,
    last_vnode  bigint   NOT NULL,
    vnodes      bigint[] NOT NULL
);
CREATE INDEX waves_by_operation ON waves (operation);

-- Armed shards may commit by themselves. A control of protocol 1 would record a rollback of that.
CREATE FUNCTION protect_handoff() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(current_setting('ringway.protocol', true), '') = '' THEN
        RAISE 'operation % is in a handoff, which this control does not know; upgrade it', OLD.id;
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER protect_handoff BEFORE UPDATE OF memo, finished_at ON operations
FOR EACH ROW WHEN (OLD.memo::text LIKE '%"handoff":{%') EXECUTE FUNCTION protect_handoff();
