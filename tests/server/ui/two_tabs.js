// Two libraries on one real database, with random changes that seldom wait for each other. Gives the faults found.
async (seed) => {
  const [{ Library }, { Conversation }, { parse, serialize }, { Database }] = await Promise.all(
    ["library", "conversation", "format", "storage"].map((name) => import(`./ui/static/${name}.js`)),
  );
  let state = seed + 1;
  const below = (count) => Math.floor(((state = (state * 48271) % 2147483647) / 2147483647) * 1e6) % count;
  const pick = (list) => list[below(list.length)];
  const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  const open = async () => {
    const library = new Library({ change() {}, deleted() {}, warn() {}, isShown: () => false });
    await library.opened;
    return library;
  };
  const isOurs = ({ id }) => id.startsWith(`${seed}-`);
  const [tabs, files, texts, latest] = [[await open(), await open()], [], new Map(), new Map()];
  const replies = new Map(); // as in the page, only the tab that began one extends it

  const say = (chat, step) => {
    const [message, ...changes] = chat.add(pick([null, ...chat.messages.map(({ id }) => id)]), { role: "assistant", text: `${step}` });
    texts.set(message.id, message.text);
    replies.set(chat, message);
    return [message, ...changes];
  };
  const actions = {
    create(tab, _, step) {
      const chat = new Conversation({ id: `${seed}-${step}`, settings: {} });
      say(chat, step);
      tab.add([chat]);
    },
    say: (tab, chat, step) => tab.save(...say(chat, step)),
    extend(tab, chat) {
      const reply = replies.get(chat);
      if (!reply) return;
      texts.set(reply.id, (reply.text += " more"));
      tab.save(reply);
    },
    async change(tab, chat, step) {
      const name = pick(["title", "settings.seed", "settings.system"]);
      tab.save(...chat.change({ [name]: `${step}` }));
      latest.set(`${chat.id} ${name}`, `${step}`);
      await pause(2); // so that the next one is later
    },
    show: (tab, chat) => tab.save(...chat.show(pick(chat.messages))),
    delete: (tab, chat) => void tab.delete(chat),
    undo: (tab) => tab.lastDeleted && tab.undo(),
    export: (tab) => files.push(serialize(tab.all.filter(isOurs))),
    import: (tab) => files.length && void tab.add(parse(pick(files)).map((saved) => new Conversation(saved))),
    wait: () => pause(below(20)),
  };
  for (let step = 0; step < 60; step++) {
    const tab = pick(tabs);
    const chat = pick(tab.all.filter(isOurs));
    await actions[chat ? pick(Object.keys(actions)) : pick(["create", "undo", "import", "wait"])](tab, chat, step);
  }

  const stateOf = (library) => serialize(library.all.filter(isOurs).toSorted((a, b) => a.id.localeCompare(b.id)));
  const database = await Database.open();
  const settle = async () => {
    for (let quiet = 0, before; quiet < 3; ) {
      const now = JSON.stringify([await database.read(), tabs.map(stateOf)]);
      [quiet, before] = [now === before ? quiet + 1 : 0, now];
      await pause(15);
    }
  };
  await settle();
  const [records, messages] = await database.read();
  const faults = messages.filter((message) => !records.some(({ id }) => id === message.conversation)).map(({ id }) => `${id} is orphaned`);
  for (const tab of tabs) {
    while (tab.lastDeleted) tab.undo();
    await settle();
  }
  for (const [at, library] of [...tabs, await open()].entries()) {
    const chats = library.all.filter(isOurs);
    const found = new Map(chats.flatMap((chat) => chat.messages.map(({ id, text }) => [id, text])));
    const fields = new Map(chats.flatMap((chat) => chat.changes.map(({ name, value }) => [`${chat.id} ${name}`, value])));
    if (found.size !== texts.size) faults.push(`seed ${seed}, tab ${at}: ${found.size} messages, not ${texts.size}`);
    for (const [wanted, had] of [[texts, found], [latest, fields]]) {
      for (const [key, value] of wanted) if (had.get(key) !== value) faults.push(`seed ${seed}, tab ${at}: ${key} is ${had.get(key)}, not ${value}`);
    }
  }
  return faults;
}
