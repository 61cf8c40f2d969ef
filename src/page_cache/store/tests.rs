use std::fs::{self, File, OpenOptions};
use std::future::poll_fn;
use std::os::unix::fs::{FileExt, MetadataExt};

use tempfile::{TempDir, tempdir};

use super::directory::RECHECK_INTERVAL;
use super::index::{MAX_PAGES_OF_URL, MAX_VARIANTS};
use super::page_writer::MAX_BUFFERED;
use super::record::MAX_INLINE_BODY;
use super::*;

const MIB: u64 = 1 << 20;
const SMALL: usize = 30_000;
const LARGE: usize = 700_000;

fn open(size: u64) -> (TempDir, PageStore) {
    let dir = tempdir().unwrap();
    let store = PageStore::open(dir.path(), size).unwrap();
    (dir, store)
}

fn digest(n: usize) -> Sha256 {
    Sha256::of(&n.to_le_bytes())
}

fn key(n: usize) -> Key {
    Key::new(&format!("https://a.test/{n}"), digest(0))
}

fn body(seed: usize, length: usize) -> Vec<u8> {
    digest(seed).0[..31].repeat(length / 31 + 1)[..length].to_vec()
}

async fn begin(store: &PageStore, key: &Key, variant: usize, body: &[u8]) -> PageWriter {
    let head = Bytes::from(format!("head {variant}"));
    let mut writer = store.begin(key, digest(variant), head, None).unwrap();
    for chunk in body.chunks(50_000) {
        poll_fn(|cx| writer.poll_ready(cx)).await;
        writer.push(Bytes::copy_from_slice(chunk));
    }
    writer
}

async fn put(store: &PageStore, n: usize, length: usize) {
    begin(store, &key(n), 0, &body(n, length)).await.finish();
}

async fn find(store: &PageStore, key: &Key) -> Option<(Bytes, StoredBody)> {
    store.find(key, Some).await
}

async fn read(mut body: StoredBody) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = poll_fn(|cx| body.poll_chunk(cx)).await {
        bytes.extend(chunk?);
    }
    Ok(bytes)
}

/// Whether the page is stored. If it is, it must be the one that `put` stored.
async fn has(store: &PageStore, n: usize, length: usize) -> bool {
    let Some((_, stored)) = find(store, &key(n)).await else { return false };
    assert!(read(stored).await.unwrap() == body(n, length), "page {n} is not what was stored");
    true
}

async fn heads(store: &PageStore, key: &Key) -> Vec<Bytes> {
    let mut heads = Vec::new();
    let note = |head| {
        heads.push(head);
        None::<()>
    };
    store.find(key, note).await;
    heads
}

async fn flush(store: &PageStore) {
    eventually(async || store.shared.queue.flush().await).await;
}

async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    for _ in 0..3000 {
        if condition().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("the condition never held");
}

fn files(dir: &TempDir, suffix: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir.path().join("pages-v1")).unwrap().map(|it| it.unwrap().path());
    paths.filter(|path| path.to_str().unwrap().ends_with(suffix)).collect()
}

/// The index is sparse, so only its blocks count.
fn disk_usage(dir: &TempDir) -> u64 {
    let size = |path: PathBuf| {
        let file = path.metadata().ok()?;
        let length = if path.ends_with("index") { 0 } else { file.len() };
        Some(length.max(file.blocks() * 512))
    };
    files(dir, "").into_iter().filter_map(size).sum()
}

fn for_writing(path: &Path) -> File {
    OpenOptions::new().write(true).open(path).unwrap()
}

#[tokio::test]
async fn pages_of_any_length_are_found_at_once_and_after_a_restart() {
    let (dir, store) = open(64 * MIB);
    let lengths = [0, 1, SMALL, MAX_INLINE_BODY, MAX_INLINE_BODY + 1, 3 * LARGE];
    for (n, length) in lengths.into_iter().enumerate() {
        assert!(!has(&store, n, length).await);
        put(&store, n, length).await;
        assert!(has(&store, n, length).await);
    }
    put(&store, 9, SMALL).await;
    store.close().await;

    let store = PageStore::open(dir.path(), 64 * MIB).unwrap();
    for (n, length) in lengths.into_iter().enumerate().chain([(9, SMALL)]) {
        assert!(has(&store, n, length).await);
    }
    eventually(async || store.usage().pages == 7).await;
    assert!(store.usage().bytes >= disk_usage(&dir));
}

#[tokio::test]
async fn the_index_grows_through_its_levels() {
    let (_dir, store) = open(64 * MIB);
    for n in 0..9000 {
        put(&store, n, 10).await;
    }
    flush(&store).await;
    for n in 0..9000 {
        assert!(has(&store, n, 10).await);
    }
}

#[tokio::test]
async fn gates_of_different_sizes_read_the_index_as_it_was_begun() {
    for (first, second) in [(10_000 * MIB, 16 * MIB), (16 * MIB, 10_000 * MIB)] {
        let (dir, first) = open(first);
        let stores = [first, PageStore::open(dir.path(), second).unwrap()];
        // Damage to the first byte loses the pages, but leaves the gates agreed.
        for damage in [None, Some(7)] {
            let index = for_writing(&files(&dir, "index")[0]);
            damage.inspect(|&level| index.write_all_at(&[level], 0).unwrap());
            let length = 10 + damage.unwrap_or(0) as usize;
            for (n, store) in stores.iter().enumerate() {
                put(store, n, length).await;
                flush(store).await;
            }
            assert!(has(&stores[0], 1, length).await && has(&stores[1], 0, length).await);
        }
    }
}

#[tokio::test]
async fn a_range_is_cut_from_either_kind_of_body() {
    let (_dir, store) = open(64 * MIB);
    for length in [SMALL, LARGE] {
        put(&store, 0, length).await;
        let (_, mut stored) = find(&store, &key(0)).await.unwrap();
        stored.restrict(7..length as u64 - 5);
        assert_eq!(stored.len(), length as u64);
        assert!(read(stored).await.unwrap() == body(0, length)[7..length - 5]);
    }
}

#[tokio::test]
async fn variants_come_newest_first_and_are_bounded() {
    let (_dir, store) = open(64 * MIB);
    for variant in [1, 2, 3, 1] {
        begin(&store, &key(0), variant, b"x").await.finish();
    }
    assert_eq!(heads(&store, &key(0)).await, ["head 1", "head 3", "head 2"]);

    for variant in 4..=MAX_VARIANTS + 1 {
        begin(&store, &key(0), variant, b"x").await.finish();
    }
    let heads = heads(&store, &key(0)).await;
    assert_eq!(heads.len(), MAX_VARIANTS);
    assert!(!heads.contains(&"head 2".into()));
}

#[tokio::test]
async fn scopes_are_kept_apart_bounded_and_invalidated_together() {
    let (_dir, store) = open(100_000 * MIB);
    let scoped = |scope| Key::new(key(0).url(), digest(scope));
    for scope in 0..=MAX_PAGES_OF_URL {
        begin(&store, &scoped(scope), scope, b"x").await.finish();
    }
    put(&store, 1, SMALL).await;
    assert!(find(&store, &scoped(0)).await.is_none());
    for scope in 1..=MAX_PAGES_OF_URL {
        assert_eq!(heads(&store, &scoped(scope)).await, [format!("head {scope}")]);
    }

    store.invalidate(key(0).url_hash());
    for scope in 0..=MAX_PAGES_OF_URL {
        assert!(find(&store, &scoped(scope)).await.is_none());
    }
    assert!(has(&store, 1, SMALL).await);
}

#[tokio::test]
async fn a_refresh_changes_the_head_and_keeps_the_body() {
    let (dir, store) = open(64 * MIB);
    for length in [SMALL, LARGE] {
        put(&store, length, length).await;
        let (_, stored) = find(&store, &key(length)).await.unwrap();
        let bodies = files(&dir, ".body");
        for (variant, head) in [(0, "same variant"), (1, "other variant")] {
            store.refresh(&stored, digest(variant), head.into());
            assert_eq!(heads(&store, &key(length)).await, [head]);
            assert!(has(&store, length, length).await);
        }
        assert_eq!(files(&dir, ".body"), bodies);
        store.discard(&stored);
        assert!(!has(&store, length, length).await);
    }
    assert!(files(&dir, ".body").is_empty());
}

#[tokio::test]
async fn a_page_that_was_replaced_or_removed_stays_readable_and_does_not_come_back() {
    let (_dir, store) = open(64 * MIB);
    for length in [SMALL, LARGE] {
        put(&store, 0, length).await;
        let (_, old) = find(&store, &key(0)).await.unwrap();
        put(&store, 0, 5).await;
        store.refresh(&old, digest(0), "refreshed".into());
        store.discard(&old);
        assert!(has(&store, 0, 5).await);

        let (_, new) = find(&store, &key(0)).await.unwrap();
        store.invalidate(key(0).url_hash());
        store.refresh(&new, digest(0), "refreshed".into());
        assert!(find(&store, &key(0)).await.is_none());
        assert!(read(old).await.unwrap() == body(0, length));
    }
}

#[tokio::test]
async fn an_unfinished_cut_or_oversized_page_is_not_stored_and_leaves_no_file() {
    let (dir, store) = open(4 * MIB);
    drop(begin(&store, &key(0), 0, &body(0, LARGE)).await);

    let mut cut = store.begin(&key(1), digest(0), Bytes::new(), Some(10)).unwrap();
    cut.push("short".into());
    cut.finish();

    assert!(store.begin(&key(2), digest(0), Bytes::new(), Some(MIB + 1)).is_none());
    let oversized = begin(&store, &key(2), 0, &body(2, 2 * LARGE)).await;
    assert!(oversized.is_abandoned());
    oversized.finish();

    store.close().await;
    assert_eq!(files(&dir, "").len(), 1, "only the index is there");
}

#[tokio::test]
async fn slow_transfers_move_to_files_and_keep_no_other_page_out() {
    let (_dir, store) = open(1024 * MIB);
    let mut slow = Vec::new();
    for n in 0..MAX_BUFFERED / MAX_INLINE_BODY + 10 {
        let length = Some(MAX_INLINE_BODY as u64);
        let mut writer = store.begin(&key(n), digest(0), Bytes::new(), length).unwrap();
        writer.push("x".into());
        slow.push(writer);
    }
    assert!(store.shared.buffered.load(std::sync::atomic::Ordering::Relaxed) <= MAX_BUFFERED);
    put(&store, 1000, SMALL).await;
    assert!(has(&store, 1000, SMALL).await);
}

#[tokio::test]
async fn one_site_cannot_take_all_the_room_for_unfinished_bodies() {
    let (_dir, store) = open(4 * MIB);
    let first = begin(&store, &key(0), 0, &body(0, LARGE)).await;
    let _second = begin(&store, &key(1), 0, &body(1, LARGE)).await;
    let third = begin(&store, &key(2), 0, &body(2, LARGE)).await;
    let other_site = Key::new("https://b.test/", digest(0));
    begin(&store, &other_site, 0, &body(2, LARGE)).await.finish();
    assert!(find(&store, &other_site).await.is_some());
    assert!(!first.is_abandoned() && third.is_abandoned());
}

#[tokio::test]
async fn a_damaged_page_is_a_miss_and_can_be_stored_again() {
    let damages: [fn(&Path); 3] = [
        |path| for_writing(path).write_all_at(b"damage", 20_000).unwrap(),
        |path| for_writing(path).set_len(20_000).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for (length, suffix) in [(SMALL, ".segment"), (LARGE, ".body")] {
        for damage in damages {
            let (dir, store) = open(64 * MIB);
            put(&store, 0, length).await;
            flush(&store).await;
            damage(&files(&dir, suffix)[0]);
            assert!(!has(&store, 0, length).await);
            assert!(files(&dir, ".body").is_empty());
            put(&store, 0, length).await;
            assert!(has(&store, 0, length).await);
        }
    }
}

#[tokio::test]
async fn damage_during_a_transfer_fails_it() {
    let (dir, store) = open(64 * MIB);
    put(&store, 0, LARGE).await;
    let (_, stored) = find(&store, &key(0)).await.unwrap();
    for_writing(&files(&dir, ".body")[0]).write_all_at(b"damage", 10).unwrap();
    assert!(read(stored).await.is_err());
    assert!(!has(&store, 0, LARGE).await);
}

#[tokio::test]
async fn a_damaged_index_loses_pages_and_their_space_comes_back() {
    for garbage in [vec![], vec![0xff; 300_000], body(1, 40_001)] {
        let (dir, store) = open(64 * MIB);
        put(&store, 0, LARGE).await;
        store.close().await;
        fs::write(&files(&dir, "index")[0], garbage).unwrap();

        let store = PageStore::open(dir.path(), 64 * MIB).unwrap();
        assert!(!has(&store, 0, LARGE).await);
        eventually(async || files(&dir, "").len() == 1).await;
        put(&store, 0, SMALL).await;
        assert!(has(&store, 0, SMALL).await);
    }
}

#[tokio::test]
async fn the_directory_may_be_deleted_while_it_is_open() {
    let temp = tempdir().unwrap();
    let dir = temp.path().join("pages");
    let store = PageStore::open(&dir, 64 * MIB).unwrap();
    put(&store, 0, SMALL).await;
    assert!(has(&store, 0, SMALL).await);
    fs::remove_dir_all(&dir).unwrap();
    assert!(!has(&store, 0, SMALL).await);

    put(&store, 0, LARGE).await;
    assert!(has(&store, 0, LARGE).await);
    assert_eq!(dir.metadata().unwrap().mode() & 0o777, 0o700);
    for file in fs::read_dir(dir.join("pages-v1")).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_newer_format_and_an_unusable_directory_are_named_with_the_fix() {
    let dir = tempdir().unwrap();
    fs::create_dir(dir.path().join("pages-v2")).unwrap();
    let error = PageStore::open(dir.path(), MIB).err().unwrap().to_string();
    assert!(error.contains("version 2") && error.contains("upgrade crawlgate"), "{error}");

    let file = tempfile::NamedTempFile::new().unwrap();
    let error = PageStore::open(file.path(), MIB).err().unwrap().to_string();
    assert!(error.contains("Not a directory") && error.contains("page_cache.dir"), "{error}");
}

#[tokio::test]
async fn the_page_that_was_used_longest_ago_is_evicted() {
    for (size, length) in [(MIB, 100_000), (MIB, 2000), (5_000_000, SMALL), (8 * MIB, LARGE)] {
        let (dir, store) = open(size);
        fs::write(dir.path().join("notes.txt"), "mine").unwrap();
        let capacity = size as usize / (length + 150);
        let filled = capacity * 8 / 10;
        for n in 0..filled {
            put(&store, n, length).await;
        }
        assert!(has(&store, 0, length).await);
        for n in filled..capacity * 13 / 10 {
            put(&store, n, length).await;
        }
        store.close().await;
        assert!(disk_usage(&dir) <= size, "{} of {size}", disk_usage(&dir));
        assert!(has(&store, 0, length).await, "pages of {length}");
        assert!(!has(&store, 1, length).await, "pages of {length}");
        for n in filled..capacity * 13 / 10 {
            assert!(has(&store, n, length).await, "page {n} of {length}");
        }
        assert!(dir.path().join("notes.txt").exists());
    }
}

#[tokio::test]
async fn eviction_follows_use_and_not_the_order_of_storing() {
    let (_dir, store) = open(4 * MIB);
    let mut order = Vec::from_iter(0..700);
    for &n in &order {
        put(&store, n, 4000).await;
    }
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    for &n in &order {
        assert!(has(&store, n, 4000).await);
    }
    for n in 700..1100 {
        put(&store, n, 4000).await;
        order.push(n);
    }
    store.close().await;
    let mut kept = Vec::new();
    for &n in &order {
        kept.push(has(&store, n, 4000).await);
    }
    assert!(kept.is_sorted(), "a page was evicted before one that was used earlier");
    assert!((600..1000).contains(&kept.iter().filter(|&&it| it).count()));
}

#[tokio::test]
async fn a_smaller_size_takes_effect_without_any_write() {
    let (dir, store) = open(64 * MIB);
    for n in 0..200 {
        put(&store, n, SMALL).await;
    }
    flush(&store).await;
    store.resize(MIB);
    eventually(async || disk_usage(&dir) <= MIB).await;
    assert!(has(&store, 199, SMALL).await);
}

#[tokio::test]
async fn replaced_pages_give_their_space_back_while_the_cache_has_room() {
    let (dir, store) = open(1024 * MIB);
    for _ in 0..200 {
        put(&store, 0, SMALL).await;
    }
    flush(&store).await;
    eventually(async || disk_usage(&dir) < 2 * MIB).await;
    assert!(has(&store, 0, SMALL).await);
}

#[tokio::test]
async fn a_few_pages_stay_when_a_large_cache_is_made_small() {
    let (dir, large) = open(10_240 * MIB);
    for n in 0..20 {
        put(&large, n, SMALL).await;
    }
    // These overflow their bucket, which lengthens the index by the whole of its second level.
    for scope in 0..MAX_PAGES_OF_URL {
        begin(&large, &Key::new("https://b.test/", digest(scope)), 0, b"").await.finish();
    }
    large.close().await;

    let small = PageStore::open(dir.path(), 4 * MIB).unwrap();
    put(&small, 20, SMALL).await;
    for n in (0..=20).rev() {
        assert!(has(&small, n, SMALL).await, "page {n} is lost");
    }
}

#[tokio::test]
async fn stores_on_one_directory_share_pages_and_its_size() {
    let (dir, first) = open(2 * MIB);
    let second = PageStore::open(dir.path(), 2 * MIB).unwrap();
    put(&first, 0, SMALL).await;
    flush(&first).await;
    assert!(has(&second, 0, SMALL).await);
    second.invalidate(key(0).url_hash());
    flush(&second).await;
    assert!(!has(&first, 0, SMALL).await);

    for n in 0..400 {
        let store = [&first, &second][n % 2];
        put(store, n, SMALL).await;
        flush(store).await;
    }
    eventually(async || disk_usage(&dir) <= 2 * MIB).await;
    for n in 380..400 {
        assert!(has(&first, n, SMALL).await && has(&second, n, SMALL).await);
    }
}

#[tokio::test]
async fn a_store_that_was_alone_claims_its_fetches_once_another_opens() {
    let (dir, first) = open(2 * MIB);
    assert!(matches!(first.claim(&key(0)), Claimed::Unneeded));
    let second = PageStore::open(dir.path(), 2 * MIB).unwrap();
    tokio::time::sleep(RECHECK_INTERVAL).await;
    let claimed = first.claim(&key(0));
    assert!(matches!(claimed, Claimed::Here(_)));
    assert!(matches!(second.claim(&key(0)), Claimed::Elsewhere));
}

#[tokio::test]
async fn a_store_that_only_reads_follows_another_to_a_new_index() {
    let (dir, reader) = open(2 * MIB);
    let writer = PageStore::open(dir.path(), 2 * MIB).unwrap();
    put(&writer, 0, SMALL).await;
    flush(&writer).await;
    assert!(has(&reader, 0, SMALL).await);

    fs::remove_file(&files(&dir, "index")[0]).unwrap();
    put(&writer, 1, SMALL).await;
    flush(&writer).await;
    tokio::time::sleep(RECHECK_INTERVAL).await;
    assert!(has(&reader, 1, SMALL).await);
    assert!(!has(&reader, 0, SMALL).await);
}

#[tokio::test]
async fn locks_that_a_suspended_gate_holds_stop_nothing() {
    let (dir, store) = open(2 * MIB);
    put(&store, 0, SMALL).await;
    flush(&store).await;
    let held = Vec::from_iter(files(&dir, "").iter().map(|path| File::open(path).unwrap()));
    held.iter().for_each(|file| file.lock().unwrap());
    assert!(has(&store, 0, SMALL).await);
    for n in 1..200 {
        put(&store, n, SMALL).await;
    }
    store.close().await;
    assert!(has(&store, 199, SMALL).await);
    assert!(disk_usage(&dir) <= 2 * MIB + SMALL as u64);
}

#[tokio::test]
async fn a_body_that_is_still_arriving_is_told_from_a_leftover() {
    let (dir, first) = open(64 * MIB);
    let writer = begin(&first, &key(0), 0, &body(0, LARGE)).await;
    flush(&first).await;
    let leftover = dir.path().join("pages-v1/0000002a.body");
    fs::write(&leftover, "half a page").unwrap();

    PageStore::open(dir.path(), 64 * MIB).unwrap().close().await;
    eventually(async || !leftover.exists()).await;
    writer.finish();
    assert!(has(&first, 0, LARGE).await);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_disk_costs_a_transfer_its_page_and_later_ones_no_time() {
    // A store without its threads is one whose disk never answers.
    let dir = tempdir().unwrap();
    let shared = Shared::new(Directory::at(dir.path()).unwrap(), 1024 * MIB);
    let threads = Threads { shared: shared.clone(), ended: CancellationToken::new() };
    let store = PageStore { shared, threads: threads.into() };
    put(&store, 0, SMALL).await;
    assert!(begin(&store, &key(1), 0, &body(1, 20 * LARGE)).await.is_abandoned());

    let start = tokio::time::Instant::now();
    assert!(store.begin(&key(2), digest(0), Bytes::new(), None).is_none());
    assert!(!has(&store, 0, SMALL).await);
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test]
async fn two_urls_with_one_tag_in_one_bucket_are_both_kept() {
    let (_dir, store) = open(1 << 20);
    let keys = [429, 628_504].map(|n| {
        let url = format!("http://localhost:21000/docs/cacheable/1.html?page={n}");
        Key::new(&url, digest(0))
    });
    assert_eq!(keys[0].url_hash().tag(), keys[1].url_hash().tag());
    for key in &keys {
        begin(&store, key, 0, key.url().as_bytes()).await.finish();
    }
    for key in &keys {
        let (_, body) = find(&store, key).await.unwrap();
        assert_eq!(read(body).await.unwrap(), key.url().as_bytes());
    }
}
