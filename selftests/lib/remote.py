# SPDX-License-Identifier: GPL-2.0
"""Method calls on objects that live in another process, perhaps in the other guest.

Plain values travel by copy. An instance of Remote stays where it is, and the caller gets a Proxy for it.
"""
import io
import pickle
import struct
import threading
import traceback

from .checks import PATIENCE, check, wait_for

LENGTH = struct.Struct("!I")


class Remote:
    # Attributes that never change, and that a proxy therefore holds a copy of.
    constants = ()

    def call(self, function, *args, **options):
        """Runs a module-level function beside this object, which is its first argument."""
        return function(self, *args, **options)

    def start(self, function, *args, **options):
        """Like call, in a thread of its own."""
        return Job(lambda: function(self, *args, **options))


class Job(Remote):
    """A function running in the background. It reaches its own Job by Job.current()."""

    local = threading.local()

    def __init__(self, work):
        self.progress = 0
        self.stopping = threading.Event()
        self.value = self.error = None
        self.thread = threading.Thread(target=self.run, args=(work,), daemon=True)
        self.thread.start()

    @classmethod
    def current(cls):
        return cls.local.job

    def run(self, work):
        Job.local.job = self
        try:
            self.value = work()
        except Exception as error:
            self.error = error

    def running(self):
        return self.thread.is_alive()

    def done_so_far(self):
        if self.error:
            raise self.error
        return self.progress

    def reach(self, progress, seconds=PATIENCE):
        wait_for(lambda: self.done_so_far() >= progress, f"step {progress} (now at {self.progress})", seconds)

    def result(self, seconds=None):
        self.thread.join(seconds)
        check(not self.running(), f"a job is still at step {self.progress} after {seconds} s")
        self.done_so_far()
        return self.value

    def ask_to_stop(self):
        self.stopping.set()

    def stop(self):
        self.ask_to_stop()
        return self.result()


class Channel:
    """Pickled values over a stream socket. Subclasses say how references are written and read."""

    def __init__(self, stream):
        self.stream = stream
        self.reader = stream.makefile("rb")

    def put(self, value):
        data = io.BytesIO()
        pickler = pickle.Pickler(data)
        pickler.persistent_id = self.to_reference
        pickler.dump(value)
        self.stream.sendall(LENGTH.pack(data.tell()) + data.getvalue())

    def get(self):
        length = self.reader.read(LENGTH.size)
        if len(length) < LENGTH.size:
            raise EOFError("the other process has gone")
        unpickler = pickle.Unpickler(io.BytesIO(self.reader.read(*LENGTH.unpack(length))))
        unpickler.persistent_load = self.from_reference
        return unpickler.load()

    def close(self):
        self.reader.close()
        self.stream.close()


class Server(Channel):
    def __init__(self, stream):
        super().__init__(stream)
        self.objects = {}

    def to_reference(self, value):
        if not isinstance(value, Remote):
            return None
        self.objects[id(value)] = value
        return id(value), {name: getattr(value, name) for name in value.constants}

    def from_reference(self, reference):
        return self.objects[reference]

    def serve(self):
        while True:
            try:
                target, method, args, options = self.get()
            except (EOFError, ConnectionError):
                return
            try:
                self.put((None, getattr(target, method)(*args, **options)))
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                places = [f"{frame.name}:{frame.lineno}" for frame in frames if frame.filename != __file__]
                error.add_note("in the agent: " + " > ".join(places))
                self.put((error, None))


class Client(Channel):
    def to_reference(self, value):
        if not isinstance(value, Proxy):
            return None
        check(value.channel is self, "an object of one host was passed to the other")
        return value.reference

    def from_reference(self, reference):
        return Proxy(self, *reference)

    def invoke(self, target, method, /, *args, **options):
        self.put((target, method, args, options))
        error, value = self.get()
        if error:
            raise error
        return value


class Proxy:
    def __init__(self, channel, reference, constants):
        self.channel = channel
        self.reference = reference
        self.__dict__.update(constants)

    def __getattr__(self, method):
        if method.startswith("__"):
            raise AttributeError(method)
        return lambda *args, **options: self.channel.invoke(self, method, *args, **options)
