-- The tables of sgx-perf's out-PID.db, which users' queries rely on.
CREATE TABLE general (key TEXT NOT NULL, value INTEGER NOT NULL);
CREATE TABLE event_map (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE threads (
    id INTEGER PRIMARY KEY, pthread_id INTEGER NOT NULL, name TEXT NOT NULL,
    start_address INTEGER NOT NULL, start_symbol TEXT, start_symbol_file_name TEXT,
    start_address_normalized INTEGER
);
CREATE TABLE ecalls (
    id INTEGER NOT NULL, eid INTEGER NOT NULL, symbol_address INTEGER NOT NULL, symbol_name TEXT,
    is_private INTEGER, PRIMARY KEY (id, eid)
);
CREATE TABLE ocalls (
    id INTEGER NOT NULL, eid INTEGER NOT NULL, symbol_name TEXT, symbol_file_name TEXT,
    symbol_address INTEGER, symbol_address_normalized INTEGER, PRIMARY KEY (id, eid)
);
CREATE TABLE events (
    id INTEGER PRIMARY KEY, type INTEGER NOT NULL, time INTEGER NOT NULL,
    involved_thread INTEGER NOT NULL, core INTEGER NOT NULL, other_thread INTEGER, arg INTEGER,
    start_function INTEGER, return_value INTEGER, name TEXT, eid INTEGER, file_name TEXT,
    enclave_start INTEGER, enclave_end INTEGER, call_id INTEGER, call_event INTEGER,
    aex_count INTEGER
);
INSERT INTO event_map VALUES
(0, 'Event'), (1, 'SignalEvent'), (2, 'ThreadEvent'), (3, 'ThreadCreationEvent'),
(4, 'ThreadCreatorEvent'), (5, 'ThreadDestructionEvent'), (6, 'ThreadSetNameEvent'),
(7, 'EnclaveEvent'), (8, 'EnclaveCreationEvent'), (9, 'EnclaveDestructionEvent'),
(10, 'EnclavePagingEvent'), (11, 'EnclavePageOutEvent'), (12, 'EnclavePageInEvent'),
(13, 'EnclaveCallEvent'), (14, 'EnclaveECallEvent'), (15, 'EnclaveECallReturnEvent'),
(16, 'EnclaveOCallEvent'), (17, 'EnclaveOCallReturnEvent'), (18, 'EnclaveSyncWaitEvent'),
(19, 'EnclaveSyncSetEvent'), (20, 'EnclaveAEXEvent');
