//! The server's sandboxes and snapshots, and their lives: start, time-out, pause, resume and kill.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use cofferdam::text::first_few;
use cofferdam::{Result, Sandbox, Snapshot};
use cofferdam_runtime::leaves;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use crate::Notes;
use crate::inside::Live;
use crate::keys::random_word;
use crate::record::{Record, Size};
use crate::refusal::{Answer, Refusal};
use crate::shelves::{Shelf, Shelves};
use crate::templates::Templates;

/// The time-out of a sandbox whose client names none.
pub(crate) const USUAL_TIMEOUT: Duration = Duration::from_secs(300);
/// The most paused sandboxes and snapshots of one key.
const MOST_KEPT: usize = 1000;
/// How long a sandbox runs on when the pause at its time-out has failed.
const TIME_TO_RETRY: Duration = Duration::from_secs(60);
/// The sandbox's own lifetime must not end it before the pause at its time-out is done.
const TIME_TO_PAUSE: Duration = Duration::from_secs(60);

/// A client may ask for just the whole lifetime, of which the start has taken a little.
const TOLERANCE: Duration = Duration::from_secs(60);

pub(crate) struct Fleet {
    pub(crate) templates: Templates,
    pub(crate) most_running: usize,
    pub(crate) starts: AtomicU64,
    shelves: Shelves,
    room: Arc<Semaphore>,
    entries: Mutex<HashMap<String, Arc<Entry>>>,
    snapshots: Mutex<Vec<Record>>,
    notes: Notes,
}

/// A sandbox that is running or paused.
pub(crate) struct Entry {
    pub(crate) owner: String,
    pub(crate) token: String,
    record: Mutex<Record>,
    live: Mutex<Option<Arc<Live>>>,
    pub(crate) deadline: watch::Sender<SystemTime>,
    /// Whoever pauses, resumes, copies or kills it holds this. It is true once the sandbox is killed.
    turn: tokio::sync::Mutex<bool>,
}

impl Entry {
    fn new(record: Record) -> Arc<Self> {
        Arc::new(Self {
            owner: record.owner.clone(),
            token: record.token.clone(),
            deadline: watch::Sender::new(record.started),
            record: Mutex::new(record),
            live: Mutex::new(None),
            turn: false.into(),
        })
    }

    pub(crate) fn record(&self) -> Record {
        self.record.lock().clone()
    }

    pub(crate) fn live(&self) -> Option<Arc<Live>> {
        self.live.lock().clone()
    }

    pub(crate) fn running(&self) -> Answer<Arc<Live>> {
        self.live().ok_or_else(|| {
            Refusal::new(StatusCode::CONFLICT, "the sandbox is paused; connect to it first")
        })
    }

    async fn take_turn(&self) -> Answer<tokio::sync::MutexGuard<'_, bool>> {
        let is_killed = self.turn.lock().await;
        if *is_killed {
            return Err(Refusal::missing("the sandbox has been killed"));
        }
        Ok(is_killed)
    }

    /// Moves the end to this long from now.
    pub(crate) fn set_timeout(&self, sandbox: &dyn Sandbox, timeout: Duration) -> Answer<()> {
        let margin =
            if self.record.lock().pauses_at_timeout { TIME_TO_PAUSE } else { Duration::ZERO };
        let left = sandbox.time_remaining().unwrap_or(timeout);
        if timeout > left + TOLERANCE {
            let message =
                format!("on this server, the sandbox can run for {} more seconds", left.as_secs());
            return Err(Refusal::invalid(message));
        }
        let last = sandbox.time_remaining().map(|left| left.saturating_sub(margin));
        let timeout = timeout.min(last.unwrap_or(timeout));
        self.deadline.send_replace(SystemTime::now() + timeout);
        Ok(())
    }

    pub(crate) async fn set_hosts(&self, hosts: Option<Vec<String>>) -> Answer<()> {
        let _turn = self.take_turn().await?;
        self.running()?.narrow(hosts.as_deref()).await?;
        self.record.lock().hosts = hosts;
        Ok(())
    }
}

impl Fleet {
    pub(crate) fn open(
        templates: Templates,
        shelves: Shelves,
        most_running: usize,
        notes: Notes,
    ) -> Result<Arc<Self>> {
        let readable = |shelf| {
            let records = shelves.records(shelf)?.into_iter();
            let noted =
                records.filter_map(|record| record.map_err(|error| notes(error.to_string())).ok());
            Result::<Vec<_>>::Ok(noted.collect())
        };
        let paused = readable(Shelf::Paused)?
            .into_iter()
            .map(|record| (record.id.clone(), Entry::new(record)));
        Ok(Arc::new(Self {
            entries: Mutex::new(paused.collect()),
            snapshots: Mutex::new(readable(Shelf::Snapshots)?),
            room: Arc::new(Semaphore::new(most_running)),
            starts: AtomicU64::new(0),
            templates,
            most_running,
            shelves,
            notes,
        }))
    }

    pub(crate) fn find(&self, id: &str) -> Option<Arc<Entry>> {
        self.entries.lock().get(id).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Entry>> {
        self.entries.lock().values().cloned().collect()
    }

    /// The snapshots of one key, the newest first.
    pub(crate) fn snapshots_of(&self, owner: &str) -> Vec<Record> {
        let mut own: Vec<_> =
            self.snapshots.lock().iter().filter(|it| it.owner == owner).cloned().collect();
        own.sort_by_key(|record| std::cmp::Reverse(record.started));
        own
    }

    fn snapshot_named(&self, owner: &str, named: &str) -> Option<Record> {
        self.snapshots_of(owner)
            .into_iter()
            .find(|it| it.id == named || it.name.as_deref() == Some(named))
    }

    /// Starts a sandbox from the template or the snapshot that its record asks for.
    pub(crate) async fn create(
        self: &Arc<Self>,
        mut record: Record,
        timeout: Duration,
    ) -> Answer<Arc<Entry>> {
        let mut saved = None;
        if let Some(snapshot) = self.snapshot_named(&record.owner, &record.asked_as) {
            record.template = snapshot.template;
            record.env = snapshot.env.into_iter().chain(record.env).collect();
            saved = Some(self.open_files(Shelf::Snapshots, &snapshot.id).await?);
        }
        self.add(record, saved.as_ref(), timeout).await
    }

    async fn open_files(&self, shelf: Shelf, id: &str) -> Answer<Snapshot> {
        self.shelves.open_files(shelf, id).await.map_err(|error| self.templates.failure(error))
    }

    async fn add(
        self: &Arc<Self>,
        record: Record,
        saved: Option<&Snapshot>,
        timeout: Duration,
    ) -> Answer<Arc<Entry>> {
        let id = record.id.clone();
        let entry = Entry::new(record.clone());
        let live = self.launch(&entry, record, saved, timeout).await?;
        self.entries.lock().insert(id, entry.clone());
        self.hand_over(&entry, live);
        Ok(entry)
    }

    async fn launch(
        &self,
        entry: &Entry,
        mut record: Record,
        saved: Option<&Snapshot>,
        timeout: Duration,
    ) -> Answer<Live> {
        let full = |_| {
            Refusal::too_many(format!("this server runs at most {} sandboxes", self.most_running))
        };
        let room = self.room.clone().try_acquire_owned().map_err(full)?;
        let sandbox = self.templates.create(&record, saved).await?;
        let live = Live::new(sandbox, record.env.clone(), room);
        entry.set_timeout(&*live.sandbox, timeout)?;
        if record.hosts.is_some() {
            live.narrow(record.hosts.as_deref()).await?;
        }
        record.started = SystemTime::now();
        *entry.record.lock() = record;
        self.starts.fetch_add(1, Relaxed);
        Ok(live)
    }

    fn hand_over(self: &Arc<Self>, entry: &Arc<Entry>, live: Live) {
        let live = Arc::new(live);
        *entry.live.lock() = Some(live.clone());
        tokio::spawn(self.clone().end_in_time(entry.clone(), live));
    }

    async fn end_in_time(self: Arc<Self>, entry: Arc<Entry>, live: Arc<Live>) {
        let mut deadline = entry.deadline.subscribe();
        loop {
            let left =
                deadline.borrow_and_update().duration_since(SystemTime::now()).unwrap_or_default();
            tokio::select! {
                _ = deadline.changed() => continue,
                _ = live.sandbox.ended() => {}
                () = tokio::time::sleep(left) => {}
            }
            let Ok(mut turn) = entry.take_turn().await else { return };
            if !entry.live().is_some_and(|now| Arc::ptr_eq(&now, &live)) {
                return;
            }
            let has_ended = live.sandbox.ending().is_some();
            if !has_ended && *deadline.borrow() > SystemTime::now() {
                continue;
            }
            let record = entry.record();
            if record.pauses_at_timeout {
                let Err(refusal) = self.pause_now(&entry).await else { return };
                (self.notes)(format!("cannot pause {}: {}", record.id, refusal.message));
                if !has_ended {
                    entry.deadline.send_replace(SystemTime::now() + TIME_TO_RETRY);
                    continue;
                }
            }
            // A failure has been noted already, and there is no client to tell.
            self.kill_now(&entry, &mut turn).await.ok();
            return;
        }
    }

    /// Resumes a paused sandbox, or gives a running one at least this long.
    pub(crate) async fn connect(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        size: Size,
        timeout: Duration,
    ) -> Answer<Arc<Live>> {
        let _turn = entry.take_turn().await?;
        if let Some(live) = entry.live() {
            if size != Size::default() {
                return Err(Refusal::invalid("only a paused sandbox can get another size"));
            }
            if *entry.deadline.borrow() < SystemTime::now() + timeout {
                entry.set_timeout(&*live.sandbox, timeout)?;
            }
            return Ok(live);
        }
        let mut record = entry.record();
        record.size.cpus = size.cpus.or(record.size.cpus);
        record.size.memory_mib = size.memory_mib.or(record.size.memory_mib);
        let id = record.id.clone();
        let saved = self.open_files(Shelf::Paused, &id).await?;
        let live = self.launch(entry, record, Some(&saved), timeout).await?;
        // After a crash, the sandbox must not come back with older files and pass for whole.
        self.shelves
            .remove(Shelf::Paused, &id)
            .await
            .map_err(|error| self.templates.failure(error))?;
        self.hand_over(entry, live);
        entry.running()
    }

    /// Resumes a sandbox for a request that has come for it, even if that client leaves.
    pub(crate) async fn wake(self: &Arc<Self>, entry: &Arc<Entry>) -> Answer<Arc<Live>> {
        let fleet = self.clone();
        let entry = entry.clone();
        let waking =
            tokio::spawn(
                async move { fleet.connect(&entry, Size::default(), USUAL_TIMEOUT).await },
            );
        waking.await.unwrap_or_else(|_| Err(Refusal::not_running()))
    }

    pub(crate) async fn pause(&self, entry: &Entry) -> Answer<()> {
        let _turn = entry.take_turn().await?;
        self.pause_now(entry).await
    }

    /// If it fails, the sandbox runs on.
    async fn pause_now(&self, entry: &Entry) -> Answer<()> {
        let live = entry.running()?;
        self.check_room_to_keep(&entry.owner)?;
        // No client may be told of a write that comes too late for the copy.
        *entry.live.lock() = None;
        if let Err(refusal) = self.keep(&live, Shelf::Paused, &entry.record()).await {
            *entry.live.lock() = Some(live);
            return Err(refusal);
        }
        entry.deadline.send_replace(SystemTime::now());
        live.end().await.map_err(|error| self.templates.failure(error))
    }

    fn check_room_to_keep(&self, owner: &str) -> Answer<()> {
        let paused =
            self.all().iter().filter(|it| it.owner == owner && it.live().is_none()).count();
        if paused + self.snapshots_of(owner).len() >= MOST_KEPT {
            return Err(Refusal::too_many(
                "a key has at most 1,000 paused sandboxes and snapshots",
            ));
        }
        Ok(())
    }

    /// The sandbox's processes run on meanwhile.
    async fn copy_files(&self, live: &Live, id: &str) -> Answer<Snapshot> {
        let copied = leaves::whole_snapshot(&*live.sandbox).await;
        let files = copied.map_err(|error| self.templates.failure(error))?;
        if !files.left_out().is_empty() {
            (self.notes)(format!(
                "left out of {id}, for holding a secret: {}",
                first_few(files.left_out())
            ));
        }
        Ok(files)
    }

    async fn keep(&self, live: &Live, shelf: Shelf, record: &Record) -> Answer<()> {
        let files = self.copy_files(live, &record.id).await?;
        self.shelves
            .keep(shelf, record, &files)
            .await
            .map_err(|error| self.templates.failure(error))
    }

    pub(crate) async fn take_snapshot(
        &self,
        entry: &Entry,
        name: Option<String>,
    ) -> Answer<Record> {
        let _turn = entry.take_turn().await?;
        let live = entry.running()?;
        self.check_room_to_keep(&entry.owner)?;
        let original = entry.record();
        let taken_of = Some(original.id.clone());
        let record = Record { name, taken_of, ..offspring(original)? };
        self.keep(&live, Shelf::Snapshots, &record).await?;
        self.snapshots.lock().push(record.clone());
        Ok(record)
    }

    pub(crate) async fn remove_snapshot(&self, owner: &str, named: &str) -> Answer<()> {
        let missing = || Refusal::missing("this key has no such snapshot");
        let id = self.snapshot_named(owner, named).ok_or_else(missing)?.id;
        self.shelves
            .remove(Shelf::Snapshots, &id)
            .await
            .map_err(|error| self.templates.failure(error))?;
        self.snapshots.lock().retain(|record| record.id != id);
        Ok(())
    }

    pub(crate) async fn fork(
        self: &Arc<Self>,
        entry: &Entry,
        count: usize,
        timeout: Duration,
    ) -> Answer<Vec<Answer<Arc<Entry>>>> {
        let turn = entry.take_turn().await?;
        let record = entry.record();
        let saved = self.copy_files(&*entry.running()?, &record.id).await?;
        drop(turn);
        let start = async |_| self.add(offspring(record.clone())?, Some(&saved), timeout).await;
        Ok(join_all((0..count).map(start)).await)
    }

    pub(crate) async fn kill(&self, entry: &Entry) -> Answer<()> {
        self.kill_now(entry, &mut *entry.take_turn().await?).await
    }

    async fn kill_now(&self, entry: &Entry, is_killed: &mut bool) -> Answer<()> {
        let id = entry.record().id;
        let live = entry.live.lock().take();
        if live.is_none() {
            self.shelves
                .remove(Shelf::Paused, &id)
                .await
                .map_err(|error| self.templates.failure(error))?;
        }
        *is_killed = true;
        self.entries.lock().remove(&id);
        let Some(live) = live else { return Ok(()) };
        live.end().await.map_err(|error| self.templates.failure(error))
    }

    /// Does to each running sandbox what its time-out would.
    pub(crate) async fn close(&self) -> Result<()> {
        self.room.close();
        let end = async |entry: Arc<Entry>| match entry.take_turn().await {
            Ok(_turn) if entry.live().is_none() => Ok(()),
            Ok(_turn) if entry.record().pauses_at_timeout => self.pause_now(&entry).await,
            Ok(mut turn) => self.kill_now(&entry, &mut turn).await,
            Err(_) => Ok(()),
        };
        let ended: Answer<()> =
            join_all(self.all().into_iter().map(end)).await.into_iter().collect();
        self.templates.close().await?;
        ended.map_err(|refusal| cofferdam::Error::other(refusal.message))
    }
}

/// The same record, with an id and a token of its own.
fn offspring(record: Record) -> Answer<Record> {
    let started = SystemTime::now();
    Ok(Record {
        id: random_word()?,
        token: random_word()?,
        started,
        idempotency_key: None,
        ..record
    })
}
