"use strict";
// The browser's memory: a list of steps that only grows, shared by every report and every tab.
// It is in IndexedDB, as localStorage has no room for tens of thousands of decisions.
const journal = (() => {
  const NAME = "student-ext";
  const tabs = new BroadcastChannel(NAME);
  const warn = () => ($("unstored").hidden = false);
  let database;

  const result = (request) =>
    new Promise((resolve, reject) => {
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    });

  function put(store, value, key) {
    try {
      const transaction = database.transaction(store, "readwrite");
      transaction.onabort = warn;
      transaction.objectStore(store).put(value, key);
      transaction.commit(); // now, as the page may be closed next
    } catch {
      warn();
    }
  }

  return {
    // Calls `take` with each stored step, and with those of other tabs as they come.
    // Returns the place in this audit at which the review stopped.
    async open(take, afterOtherTab) {
      tabs.onmessage = (message) => {
        take(message.data);
        afterOtherTab();
      };
      try {
        const request = indexedDB.open(NAME, 1);
        request.onupgradeneeded = () => {
          request.result.createObjectStore("steps", { autoIncrement: true });
          request.result.createObjectStore("places");
        };
        database = await result(request);
        const store = (name) => database.transaction(name).objectStore(name);
        (await result(store("steps").getAll())).forEach(take);
        return await result(store("places").get(data.scope));
      } catch {
        warn();
      }
    },

    append(step) {
      put("steps", step);
      tabs.postMessage(step);
    },

    rememberPlace: (place) => put("places", place, data.scope),
  };
})();
